//! A few values of a saved object, without the cost of exporting the rest.

use foldhash::HashMap;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::tables::Table;
use super::{graph, list, text};
use crate::memory::{Growing, collected};
use crate::pickle::{Item, Value};
use crate::torch::{Graph, Meaning};

const HANDLE_BYTES: usize = size_of::<i64>();
/// The handle of `None`. One below it packs a kind of value with an index into the arena.
const NONE: i64 = -1;
/// A string up to this long is hashed at each use. A longer one is known again by its handle.
const SHORT_TEXT: usize = 256;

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

/// What `pthrs._table.browsing.Browser` describes, with each vector of handles as bytes.
#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Browser(Py<Table>);

#[pyfunction]
pub(super) fn browse(table: Py<Table>) -> Browser {
    Browser(table)
}

impl Browser {
    fn graph(&self) -> &Graph {
        &self.0.get().0.graph
    }

    /// The handle of what a value stands for. A tensor is known by the call that makes it.
    fn handle(&self, value: Value) -> i64 {
        let graph = self.graph();
        let value = if let Meaning::Value(meant) = graph.meaning(value) { meant } else { value };
        if let Item::Int(number @ 0..) = graph.arena.get(value) {
            return number;
        }
        let (kind, index) = match value {
            Value::None => return NONE,
            Value::Small(number) => return number.into(),
            Value::True => (1, 0),
            Value::False => (2, 0),
            Value::Node(index) => (3, index),
            Value::Global(index) => (4, index),
            Value::Call(index) => (5, index),
        };
        NONE - ((kind << 32) | i64::from(index))
    }

    /// The reverse of `handle`, except that an integer gives `None`: nothing looks inside one.
    fn value(&self, handle: i64) -> PyResult<Value> {
        if handle >= NONE {
            return Ok(Value::None);
        }
        let arena = &self.graph().arena;
        let packed = NONE - handle;
        let index = packed as u32;
        match packed >> 32 {
            1 => Ok(Value::True),
            2 => Ok(Value::False),
            3 if (index as usize) < arena.nodes.len() => Ok(Value::Node(index)),
            4 if (index as usize) < arena.globals.len() => Ok(Value::Global(index)),
            5 if (index as usize) < arena.calls.len() => Ok(Value::Call(index)),
            _ => Err(PyIndexError::new_err("no such handle")),
        }
    }

    fn values<'a>(&'a self, handles: &'a [u8]) -> impl Iterator<Item = PyResult<Value>> + 'a {
        let (handles, _) = handles.as_chunks::<HANDLE_BYTES>();
        handles.iter().map(|&handle| self.value(i64::from_ne_bytes(handle)))
    }

    /// A vector with what `answer` gives for each handle's value.
    fn map<'py>(
        &self,
        py: Python<'py>,
        handles: &[u8],
        mut answer: impl FnMut(Value) -> PyResult<i64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, handles.len(), |cells| {
            for (cell, value) in cells.chunks_exact_mut(HANDLE_BYTES).zip(self.values(handles)) {
                cell.copy_from_slice(&answer(value?)?.to_ne_bytes());
            }
            Ok(())
        })
    }

    fn contents(&self, container: Value) -> &[Value] {
        match self.graph().item(container) {
            Some(Item::Dict(values) | Item::List(values) | Item::Tuple(values)) => values,
            _ => &[],
        }
    }
}

#[pymethods]
impl Browser {
    fn root(&self) -> i64 {
        self.handle(self.0.get().0.root)
    }

    fn states<'py>(&self, py: Python<'py>, objects: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        self.map(py, objects, |object| match self.graph().item(object) {
            Some(Item::Call(call)) => Ok(self.handle(call.state())),
            _ => Ok(NONE),
        })
    }

    fn lengths<'py>(
        &self,
        py: Python<'py>,
        containers: &[u8],
        mappings: bool,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.map(py, containers, |container| match self.graph().item(container) {
            Some(Item::Dict(entries)) if mappings => Ok(entries.len() as i64),
            Some(Item::List(items) | Item::Tuple(items)) if !mappings => Ok(items.len() as i64),
            _ => Ok(-1),
        })
    }

    fn children<'py>(&self, py: Python<'py>, containers: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        let mut count = 0;
        for container in self.values(containers) {
            count += self.contents(container?).len();
        }
        PyBytes::new_with(py, count * HANDLE_BYTES, |cells| {
            let children = self.values(containers).flatten().flat_map(|value| self.contents(value));
            for (cell, &child) in cells.chunks_exact_mut(HANDLE_BYTES).zip(children) {
                cell.copy_from_slice(&self.handle(child).to_ne_bytes());
            }
            Ok(())
        })
    }

    fn lookup<'py>(
        &self,
        py: Python<'py>,
        mappings: &[u8],
        key: String,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let step = Step::Text(key);
        self.map(py, mappings, |mapping| {
            Ok(follow(self.graph(), mapping, &step).map_or(NONE, |value| self.handle(value)))
        })
    }

    fn texts<'py>(
        &self,
        py: Python<'py>,
        values: &[u8],
    ) -> PyResult<(Bound<'py, PyBytes>, Bound<'py, PyList>)> {
        let mut distinct: Vec<&[u8]> = Vec::new();
        let mut by_content: HashMap<&[u8], i64> = HashMap::default();
        let mut by_handle: HashMap<Value, i64> = HashMap::default();
        let positions = self.map(py, values, |value| {
            let Some(Item::Text(content)) = self.graph().item(value) else { return Ok(-1) };
            if let Some(&position) = by_handle.get(&value) {
                return Ok(position);
            }
            let position = by_content.get(content).copied().unwrap_or(distinct.len() as i64);
            if position == distinct.len() as i64 {
                distinct.try_push(content)?;
                by_content.try_push((content, position))?;
            }
            if content.len() > SHORT_TEXT {
                by_handle.try_push((value, position))?;
            }
            Ok(position)
        })?;
        Ok((positions, list(py, distinct.into_iter().map(|content| text(py, content)))?))
    }

    fn nodes<'py>(&self, py: Python<'py>, values: &[u8]) -> PyResult<Bound<'py, PyList>> {
        let mut roots = Vec::new();
        for value in self.values(values) {
            roots.try_push(value?)?;
        }
        let no_leaves = collected(self.graph().tensors.iter().map(|_| None))?;
        graph::export(py, self.graph(), &roots, &no_leaves, &[])
    }
}
