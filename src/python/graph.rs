//! A graph as Python's inert nodes, with each call replaced by what it stands for.

use foldhash::HashMap;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyInt, PyList, PyTuple};

use super::text;
use crate::pickle::{Item, Value};
use crate::torch::{Graph, Meaning};

type Object<'py> = Bound<'py, PyAny>;

struct Exporter<'a, 'py> {
    graph: &'a Graph,
    nodes: Bound<'py, PyModule>,
    global: Object<'py>,
    tensor: &'a Object<'py>,
    made: HashMap<Meaning, Object<'py>>,
    /// Mutable nodes start empty, which is how cycles close.
    unfilled: Vec<(Value, Object<'py>)>,
}

pub(super) fn export<'py>(
    graph: &Graph,
    roots: [Value; 2],
    tensor: &Object<'py>,
) -> PyResult<[Object<'py>; 2]> {
    let py = tensor.py();
    let (nodes, global) =
        (py.import("pthrs._model.nodes")?, py.import("pthrs._model.nodes")?.getattr("Global")?);
    let mut exporter =
        Exporter { graph, nodes, global, tensor, made: HashMap::default(), unfilled: Vec::new() };
    let roots = [exporter.object(roots[0])?, exporter.object(roots[1])?];
    while let Some((value, shell)) = exporter.unfilled.pop() {
        exporter.fill(value, &shell)?;
    }
    Ok(roots)
}

impl<'py> Exporter<'_, 'py> {
    fn object(&mut self, value: Value) -> PyResult<Object<'py>> {
        let (graph, wanted) = (self.graph, self.graph.meaning(value));
        // A tuple is made after its items. It can hold only older tuples, so this ends.
        let mut pending = vec![(wanted, 0)];
        while let Some((meaning, next)) = pending.pop() {
            if self.made.contains_key(&meaning) {
                continue;
            }
            let items =
                if let Meaning::Value(value) = meaning { graph.arena.items(value) } else { &[] };
            if let Some(&item) = items.get(next) {
                pending.extend([(meaning, next + 1), (graph.meaning(item), 0)]);
            } else {
                let object = self.make(meaning)?;
                self.made.insert(meaning, object);
            }
        }
        Ok(self.made[&wanted].clone())
    }

    fn list(&mut self, values: &[Value]) -> PyResult<Bound<'py, PyList>> {
        PyList::new(
            self.nodes.py(),
            values.iter().map(|&value| self.object(value)).collect::<PyResult<Vec<_>>>()?,
        )
    }

    fn make(&mut self, meaning: Meaning) -> PyResult<Object<'py>> {
        let (graph, py) = (self.graph, self.nodes.py());
        let value = match meaning {
            Meaning::Value(value) => value,
            Meaning::Tensor(index) => return self.tensor.call1((index,)),
            Meaning::Sparse(index) => {
                let sparse = &graph.sparse[index as usize];
                let parts = sparse
                    .parts
                    .iter()
                    .map(|&(name, part)| Ok((name, self.tensor.call1((part,))?)));
                let parts = PyTuple::new(py, parts.collect::<PyResult<Vec<_>>>()?)?;
                return self.nodes.call_method1(
                    "Sparse",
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
                let (bytes, signed) =
                    (PyBytes::new(py, &number.to_signed_bytes_le()), PyDict::new(py));
                signed.set_item("signed", true)?;
                return py.get_type::<PyInt>().call_method(
                    "from_bytes",
                    (bytes, "little"),
                    Some(&signed),
                );
            }
            Item::Text(bytes) => return Ok(text(py, bytes)?.into_any()),
            Item::OldText(bytes) => return self.nodes.call_method1("OldText", (bytes,)),
            Item::Bytes(bytes) => return bytes.into_bound_py_any(py),
            Item::ByteArray(bytes) => return Ok(PyByteArray::new(py, bytes).into_any()),
            Item::Global([module, name]) => {
                return self.global.call1((
                    text(py, graph.arena.bytes(module))?,
                    text(py, graph.arena.bytes(name))?,
                ));
            }
            Item::Tuple(items) => {
                return Ok(PyTuple::new(
                    py,
                    items.iter().map(|&item| &self.made[&graph.meaning(item)]),
                )?
                .into_any());
            }
            Item::List(_) => PyList::empty(py).into_any(),
            Item::Dict(_) => self.nodes.call_method1("Dict", (py.None(),))?,
            Item::Set { frozen, .. } => self.nodes.call_method1("Set", (py.None(), frozen))?,
            Item::Call(_) => self.nodes.call_method1("Call", (py.None(), py.None()))?,
        };
        self.unfilled.push((value, shell.clone()));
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
