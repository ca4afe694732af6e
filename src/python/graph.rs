//! A graph as Python's inert nodes. A call is replaced by what it stands for, unless it is kept.

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyInt, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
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
    /// Which calls stay as they were saved.
    kept: &'a [bool],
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
    roots: &[Value],
    leaves: &[Option<Object<'py>>],
    kept: &[bool],
) -> PyResult<Bound<'py, PyList>> {
    let (nodes, numbered) =
        (py.import("pthrs._graph.nodes")?, filled(graph.arena.nodes.len(), None)?);
    let (others, unfilled) = Default::default();
    let mut exporter = Exporter {
        graph,
        nodes,
        leaves,
        kept,
        numbered,
        others,
        unfilled,
        count: 0,
        watch: Watch::new(),
    };
    let roots = exporter.list(roots)?;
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

    /// What is exported in a value's place.
    #[inline]
    fn shown(&self, value: Value) -> Meaning {
        if let Value::Call(index) = value
            && self.kept.get(index as usize) == Some(&true)
            && !self.graph.is_stand_in(index)
        {
            return Meaning::Value(value);
        }
        self.graph.meaning(value)
    }

    fn object(&mut self, value: Value) -> PyResult<Object<'py>> {
        self.node(self.shown(value))
    }

    fn node(&mut self, wanted: Meaning) -> PyResult<Object<'py>> {
        let graph = self.graph;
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
                pending.extend([(meaning, next + 1), (self.shown(item), 0)]);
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
            Meaning::Tensor(_) => return self.nodes.getattr(intern!(py, "Unread"))?.call0(),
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
                let items = list(py, items.iter().map(|&item| self.known(self.shown(item))))?;
                return Ok(items.as_sequence().to_tuple()?.into_any());
            }
            Item::List(_) => PyList::empty(py).into_any(),
            Item::Dict(_) => call(&self.nodes.getattr(intern!(py, "Dict"))?, (py.None(),))?,
            Item::Set { frozen, .. } => call(&self.nodes.getattr("Set")?, (py.None(), frozen))?,
            Item::Call(saved) => call(
                &self.nodes.getattr(intern!(py, "Call"))?,
                (py.None(), py.None(), saved.opcode()),
            )?,
        };
        self.unfilled.try_push((value, shell.clone()))?;
        Ok(shell)
    }

    fn fill(&mut self, value: Value, shell: &Object<'py>) -> PyResult<()> {
        let py = shell.py();
        match self.graph.arena.get(value) {
            Item::List(items) => {
                shell.call_method1(intern!(py, "extend"), (self.list(items)?,)).map(drop)
            }
            Item::Dict(entries) => shell.setattr(intern!(py, "entries"), self.list(entries)?),
            Item::Set { items, .. } => shell.setattr("items", self.list(items)?),
            Item::Call(call) => {
                shell.setattr(intern!(py, "function"), self.object(call.function)?)?;
                shell.setattr(intern!(py, "args"), self.object(call.args)?)?;
                let lists = [
                    (intern!(py, "items"), call.items()),
                    (intern!(py, "entries"), call.entries()),
                    (intern!(py, "states"), call.states()),
                ];
                for (name, values) in lists.into_iter().filter(|(_, values)| !values.is_empty()) {
                    shell.setattr(name, self.list(values)?)?;
                }
                if call.keywords() > 0 {
                    shell.setattr("keywords", call.keywords())?;
                }
                match self.graph.meaning(value) {
                    Meaning::Value(meant) if meant == value => Ok(()),
                    meaning => shell.setattr(intern!(py, "_meaning"), (self.node(meaning)?,)),
                }
            }
            _ => Ok(()),
        }
    }
}
