//! A graph as Python's inert nodes, with each call replaced by what it stands for.

use foldhash::HashMap;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyInt, PyList, PyTuple};
use smallvec::SmallVec;

use super::calls::call;
use super::columns::malformed;
use super::{bytes, list, text};
use crate::Error;
use crate::memory::{Growing, Watch, filled, probe};
use crate::pickle::{Item, Value};
use crate::torch::{Graph, Meaning};

/// PyO3 panics if it cannot make a small object. So there must be room for this many more of them.
const BATCH: usize = 1024;
const ROOM_FOR_BATCH: u64 = 4 << 20;

type Object<'py> = Bound<'py, PyAny>;

struct Exporter<'a, 'py> {
    graph: &'a Graph,
    nodes: Bound<'py, PyModule>,
    /// What stands for each saved tensor.
    leaves: &'a [Option<Object<'py>>],
    /// The arena's nodes, and then all else that has been made.
    numbered: Vec<Option<Object<'py>>>,
    others: HashMap<Meaning, Object<'py>>,
    /// Mutable nodes start empty, which is how cycles close.
    unfilled: Vec<(Value, Object<'py>)>,
    count: usize,
    watch: Watch,
}

pub(super) fn export<'py>(
    py: Python<'py>,
    graph: &Graph,
    roots: [Value; 2],
    leaves: &[Option<Object<'py>>],
) -> PyResult<[Object<'py>; 2]> {
    let (nodes, numbered) =
        (py.import("pthrs._model.nodes")?, filled(graph.arena.nodes.len(), None)?);
    let (others, unfilled) = Default::default();
    let mut exporter = Exporter {
        graph,
        nodes,
        leaves,
        numbered,
        others,
        unfilled,
        count: 0,
        watch: Watch::new(),
    };
    let roots = [exporter.object(roots[0])?, exporter.object(roots[1])?];
    while let Some((value, shell)) = exporter.unfilled.pop() {
        exporter.fill(value, &shell)?;
    }
    Ok(roots)
}

impl<'py> Exporter<'_, 'py> {
    fn made(&self, meaning: Meaning) -> Option<&Object<'py>> {
        match meaning {
            Meaning::Tensor(index) if self.leaves[index as usize].is_some() => {
                self.leaves[index as usize].as_ref()
            }
            Meaning::Value(Value::Node(index)) => self.numbered[index as usize].as_ref(),
            _ => self.others.get(&meaning),
        }
    }

    fn known(&self, meaning: Meaning) -> PyResult<Object<'py>> {
        self.made(meaning).cloned().ok_or_else(malformed)
    }

    fn object(&mut self, value: Value) -> PyResult<Object<'py>> {
        let (graph, wanted) = (self.graph, self.graph.meaning(value));
        // A tuple is made after its items. It can hold only older tuples, so this ends.
        let mut pending = SmallVec::<[_; 4]>::from_slice(&[(wanted, 0)]);
        while let Some((meaning, next)) = pending.pop() {
            if self.made(meaning).is_some() {
                continue;
            }
            let items =
                if let Meaning::Value(value) = meaning { graph.arena.items(value) } else { &[] };
            if let Some(&item) = items.get(next) {
                pending.try_reserve(2).map_err(|_| Error::out_of_memory())?;
                pending.extend([(meaning, next + 1), (graph.meaning(item), 0)]);
            } else if let Meaning::Value(Value::Node(index)) = meaning {
                self.numbered[index as usize] = Some(self.make(meaning)?);
            } else {
                let object = self.make(meaning)?;
                self.others.try_push((meaning, object))?;
            }
        }
        self.known(wanted)
    }

    fn list(&mut self, values: &[Value]) -> PyResult<Bound<'py, PyList>> {
        list(self.nodes.py(), values.iter().map(|&value| self.object(value)))
    }

    fn make(&mut self, meaning: Meaning) -> PyResult<Object<'py>> {
        let (graph, py) = (self.graph, self.nodes.py());
        self.watch.check()?;
        if self.count.is_multiple_of(BATCH) {
            probe(ROOM_FOR_BATCH)?;
        }
        self.count += 1;
        let value = match meaning {
            Meaning::Value(value) => value,
            // One that is only called, or passed to what is, is no part of the structure.
            Meaning::Tensor(_) => return py.get_type::<PyAny>().call0(),
            Meaning::Sparse(index) => {
                let sparse = &graph.sparse[index as usize];
                let parts =
                    sparse.parts.iter().map(|&(name, part)| (name, &self.leaves[part as usize]));
                let parts = PyTuple::new(py, parts)?;
                return call(
                    &self.nodes.getattr("Sparse")?,
                    (sparse.layout, PyTuple::new(py, &sparse.shape)?, parts),
                );
            }
        };
        let shell = match graph.arena.get(value) {
            Item::None => return Ok(py.None().into_bound(py)),
            Item::Bool(flag) => return flag.into_bound_py_any(py),
            Item::Int(number) => return number.into_bound_py_any(py),
            Item::Float(number) => return number.into_bound_py_any(py),
            Item::Big(number) => {
                probe(number.bits() / 2)?;
                let (bytes, signed) = (bytes(py, &number.to_signed_bytes_le())?, PyDict::new(py));
                signed.set_item("signed", true)?;
                return py.get_type::<PyInt>().call_method(
                    "from_bytes",
                    (bytes, "little"),
                    Some(&signed),
                );
            }
            Item::Text(bytes) => return Ok(text(py, bytes)?.into_any()),
            Item::OldText(data) => {
                return call(&self.nodes.getattr("OldText")?, (bytes(py, data)?,));
            }
            Item::Bytes(data) => return Ok(bytes(py, data)?.into_any()),
            Item::ByteArray(data) => {
                return Ok(PyByteArray::from(bytes(py, data)?.as_any())?.into_any());
            }
            Item::Global([module, name]) => {
                return call(
                    &self.nodes.getattr("Global")?,
                    (text(py, graph.arena.bytes(module))?, text(py, graph.arena.bytes(name))?),
                );
            }
            Item::Tuple(items) => {
                let items = list(py, items.iter().map(|&item| self.known(graph.meaning(item))))?;
                return Ok(items.as_sequence().to_tuple()?.into_any());
            }
            Item::List(_) => PyList::empty(py).into_any(),
            Item::Dict(_) => call(&self.nodes.getattr("Dict")?, (py.None(),))?,
            Item::Set { frozen, .. } => call(&self.nodes.getattr("Set")?, (py.None(), frozen))?,
            Item::Call(_) => call(&self.nodes.getattr("Call")?, (py.None(), py.None()))?,
        };
        self.unfilled.try_push((value, shell.clone()))?;
        Ok(shell)
    }

    fn fill(&mut self, value: Value, shell: &Object<'py>) -> PyResult<()> {
        match self.graph.arena.get(value) {
            Item::List(items) => shell.call_method1("extend", (self.list(items)?,)).map(drop),
            Item::Dict(entries) => shell.setattr("entries", self.list(entries)?),
            Item::Set { items, .. } => shell.setattr("items", self.list(items)?),
            Item::Call(call) => {
                shell.setattr("function", self.object(call.function)?)?;
                shell.setattr("args", self.object(call.args)?)?;
                shell.setattr("items", self.list(call.items())?)?;
                shell.setattr("entries", self.list(call.entries())?)?;
                shell.setattr("state", self.object(call.state())?)
            }
            _ => Ok(()),
        }
    }
}
