//! A few values of a saved object, without the cost of exporting the rest.

use pyo3::prelude::*;
use pyo3::types::PyList;

use super::graph;
use super::tables::Table;
use crate::memory::collected;
use crate::pickle::{Item, Value};
use crate::torch::Graph;

/// A mapping's key, or a position in a sequence.
#[derive(FromPyObject)]
pub(super) enum Step {
    Number(u32),
    Text(String),
}

fn follow(graph: &Graph, value: Value, step: &Step) -> Option<Value> {
    let is_step = |key| match (graph.item(key), step) {
        (Some(Item::Text(text)), Step::Text(wanted)) => text == wanted.as_bytes(),
        (Some(Item::Int(number)), Step::Number(wanted)) => number == i64::from(*wanted),
        _ => false,
    };
    match (graph.item(value)?, step) {
        // Of keys that repeat, the last counts.
        (Item::Dict(entries), _) => {
            Some(entries.chunks_exact(2).rfind(|pair| is_step(pair[0]))?[1])
        }
        (Item::List(items) | Item::Tuple(items), &Step::Number(at)) => {
            items.get(at as usize).copied()
        }
        _ => None,
    }
}

/// The node that each path leads to, or `None`, with one of `leaves` for each saved tensor.
#[pyfunction]
pub(super) fn excerpt<'py>(
    table: &Table,
    leaves: &Bound<'py, PyList>,
    paths: Vec<Vec<Step>>,
) -> PyResult<Bound<'py, PyList>> {
    let graph = &table.0.graph;
    let end = |path: &Vec<Step>| {
        let found = path.iter().try_fold(table.0.root, |value, step| follow(graph, value, step));
        found.unwrap_or(Value::None)
    };
    let roots = collected(paths.iter().map(end))?;
    graph::export(leaves.py(), graph, &roots, &table.by_index(leaves)?, &[])
}
