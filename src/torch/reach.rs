//! What some values lead to: through each call as it was saved, and through its meaning.

use super::{Graph, Meaning};
use crate::Result;
use crate::memory::{Growing, Watch, append, filled};
use crate::pickle::{Item, Value};

/// Whether each of a graph's calls and tensors was reached. With no flags, none was.
#[derive(Default)]
pub(crate) struct Reached {
    pub calls: Vec<bool>,
    pub tensors: Vec<bool>,
}

impl Reached {
    pub fn from(graph: &Graph, mut pending: Vec<Value>) -> Result<Self> {
        let (arena, watch) = (&graph.arena, Watch::new());
        let mut nodes = filled(arena.nodes.len(), false)?;
        let mut calls = filled(arena.calls.len(), false)?;
        let mut tensors = filled(graph.tensors.len(), false)?;
        while let Some(value) = pending.pop() {
            let seen = match value {
                Value::Node(at) => &mut nodes[at as usize],
                Value::Call(at) => &mut calls[at as usize],
                _ => continue,
            };
            if std::mem::replace(seen, true) {
                continue;
            }
            watch.check()?;
            match arena.get(value) {
                Item::Tuple(items)
                | Item::List(items)
                | Item::Dict(items)
                | Item::Set { items, .. } => append(&mut pending, items)?,
                Item::Call(call) => {
                    for part in
                        [&[call.function, call.args], call.items(), call.entries(), call.states()]
                    {
                        append(&mut pending, part)?;
                    }
                    match graph.meaning(value) {
                        Meaning::Value(meant) => pending.try_push(meant)?,
                        Meaning::Tensor(at) => tensors[at as usize] = true,
                        // Its parts are among its arguments.
                        Meaning::Sparse(_) => {}
                    }
                }
                _ => {}
            }
        }
        Ok(Self { calls, tensors })
    }
}
