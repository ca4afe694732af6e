//! What parsing a checkpoint gives: its named tensors, and the graph that they came from.

use std::borrow::Cow;

use crate::Result;
use crate::limits::Parsing;
use crate::memory::{Growing, Watch, collected, filled};
use crate::names::{self, Names};
use crate::pickle::{Item, Value};
use crate::tensor::Tensor;
use crate::torch::{Graph, Interpreter, Meaning, Reached};

pub(crate) struct Table {
    pub format: &'static str,
    pub graph: Graph,
    /// The saved object, and the constants of a TorchScript archive.
    pub root: Value,
    pub constants: Value,
    pub names: Names,
    /// The file was saved without its storages' bytes.
    pub skip_data: bool,
    /// Another save follows in the same file.
    pub continues: bool,
}

impl Table {
    pub fn new(
        format: &'static str,
        words: Interpreter,
        root: Value,
        constants: Value,
        parsing: &Parsing,
    ) -> Result<Self> {
        let (graph, mut meter) = words.finish();
        let names = names::name_tensors(&graph, root, constants, parsing, &mut meter)?;
        Ok(Self { format, graph, root, constants, names, skip_data: false, continues: false })
    }

    pub fn tensor(&self, row: usize) -> &Tensor {
        self.graph.tensor(self.names.rows[row].leaf.tensor)
    }

    /// The indices of the tensors in the saved structure, named or not, in order, and their count.
    /// Then come those that are only attributes of others. The graph has yet more, such as the
    /// storages that these were made from.
    pub fn saved_tensors(&self) -> Result<(Vec<u32>, usize)> {
        let Graph { arena, tensors, sparse, .. } = &self.graph;
        let mut saved = filled(tensors.len(), false)?;
        let (mut nodes, mut calls) =
            (filled(arena.nodes.len(), false)?, filled(arena.calls.len(), false)?);
        let (tops, watch) = ([self.root, self.constants], Watch::new());
        let mut pending = vec![Cow::Borrowed(&tops[..])];
        while let Some(values) = pending.pop() {
            for &value in values.iter() {
                let (seen, value) = match self.graph.meaning(value) {
                    Meaning::Value(value @ Value::Node(at)) => (&mut nodes[at as usize], value),
                    Meaning::Value(value @ Value::Call(at)) => (&mut calls[at as usize], value),
                    Meaning::Value(_) => continue,
                    Meaning::Tensor(index) => (&mut saved[index as usize], Value::None),
                    Meaning::Sparse(index) => {
                        let parts = sparse[index as usize].parts.iter();
                        parts.for_each(|&(_, part)| saved[part as usize] = true);
                        continue;
                    }
                };
                if std::mem::replace(seen, true) {
                    continue;
                }
                watch.check()?;
                pending.try_reserve(3)?;
                match arena.get(value) {
                    Item::Tuple(items)
                    | Item::List(items)
                    | Item::Dict(items)
                    | Item::Set { items, .. } => pending.push(items.into()),
                    Item::Call(call) => pending.extend([
                        call.items().into(),
                        call.entries().into(),
                        vec![call.args, call.state()].into(),
                    ]),
                    _ => {}
                }
            }
        }
        let mut indices =
            collected((0..).zip(&saved).filter_map(|(at, saved)| saved.then_some(at)))?;
        let (count, named) = (indices.len(), self.names.rows.iter().map(|row| row.leaf.tensor));
        indices
            .try_extend(named.filter(|&at| !std::mem::replace(&mut saved[at as usize], true)))?;
        Ok((indices, count))
    }

    /// All that the pickles left in their results, or made and threw away.
    pub fn reached(&self) -> Result<Reached> {
        let effects = self.graph.arena.effects.iter().copied();
        Reached::from(&self.graph, collected(effects.chain([self.root, self.constants]))?)
    }
}
