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
use crate::memory::{Growing, Watch, append, collected, copied, filled, probe};
use crate::pickle::{Call, Item, Value};
use crate::torch::{Graph, Meaning, Reached};

/// PyO3 panics if it cannot make a small object. So there must be room for this many more of them.
const BATCH: usize = 1024;
const ROOM_FOR_BATCH: u64 = 4 << 20;

/// A storage, an offset, a shape, strides, `requires_grad` and hooks. Any more are flags or a dtype.
const PLAIN_TENSOR_ARGUMENTS: usize = 6;

type Object<'py> = Bound<'py, PyAny>;

/// How much of a call is exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    /// What it stands for takes its place.
    Meaning,
    /// Its function and its meaning, without the arguments and states that hold an array's bytes.
    Function,
    Whole,
}

impl Detail {
    fn whole_if(kept: bool) -> Self {
        if kept { Self::Whole } else { Self::Meaning }
    }

    /// The least from which a call's value can be built, and later saved as it was.
    pub fn for_values(graph: &Graph, index: u32) -> Self {
        let saved = &graph.arena.calls[index as usize];
        match graph.meaning(Value::Call(index)) {
            Meaning::Tensor(_) if is_ordinary_tensor(graph, saved) => Self::Meaning,
            Meaning::Tensor(_) if holds_its_bytes(graph, saved) => Self::Function,
            Meaning::Value(value) => {
                Self::whole_if(!matches!(graph.arena.get(value), Item::Bytes(_) | Item::Set { .. }))
            }
            _ => Self::Whole,
        }
    }

    /// The least from which a call can be pickled again. The columns say all of a plain tensor.
    pub fn for_pickling(graph: &Graph, index: u32) -> Self {
        let saved = &graph.arena.calls[index as usize];
        let is_plain_tensor = matches!(graph.meaning(Value::Call(index)), Meaning::Tensor(_))
            && is_ordinary_tensor(graph, saved)
            && graph.arena.items(saved.args).len() == PLAIN_TENSOR_ARGUMENTS
            && saved.states().is_empty();
        Self::whole_if(!is_plain_tensor)
    }
}

/// What an export is to hold: the detail of each call, and whether each tensor needs a leaf.
pub(super) struct Selection {
    pub details: Vec<Detail>,
    pub tensors: Vec<bool>,
}

impl Selection {
    /// Every call that was reached, whole.
    pub fn whole(Reached { calls, tensors }: Reached) -> crate::Result<Self> {
        Ok(Self { details: collected(calls.into_iter().map(Detail::whole_if))?, tensors })
    }

    /// What these roots lead to, through as much of each call as `detail_of` asks for.
    pub fn reachable(
        graph: &Graph,
        roots: &[Value],
        detail_of: fn(&Graph, u32) -> Detail,
    ) -> crate::Result<Self> {
        let (arena, watch) = (&graph.arena, Watch::new());
        let mut details = filled(arena.calls.len(), Detail::Meaning)?;
        let mut tensors = filled(graph.tensors.len(), false)?;
        let mut seen_nodes = filled(arena.nodes.len(), false)?;
        let mut seen_calls = filled(arena.calls.len(), false)?;
        let mut pending = copied(roots)?;
        while let Some(value) = pending.pop() {
            let seen = match value {
                Value::Node(index) => &mut seen_nodes[index as usize],
                Value::Call(index) => &mut seen_calls[index as usize],
                _ => continue,
            };
            if std::mem::replace(seen, true) {
                continue;
            }
            watch.check()?;
            match (value, arena.get(value)) {
                (Value::Call(index), Item::Call(saved)) => {
                    let detail = detail_of(graph, index);
                    details[index as usize] = detail;
                    if detail == Detail::Whole {
                        append(&mut pending, &[saved.function, saved.args])?;
                        for part in [saved.items(), saved.entries(), saved.states()] {
                            append(&mut pending, part)?;
                        }
                    }
                    match graph.meaning(value) {
                        Meaning::Value(meant) => pending.try_push(meant)?,
                        Meaning::Tensor(index) => tensors[index as usize] = true,
                        // Its parts are among its arguments.
                        Meaning::Sparse(_) => {}
                    }
                }
                (_, Item::Tuple(items) | Item::List(items) | Item::Dict(items))
                | (_, Item::Set { items, .. }) => append(&mut pending, items)?,
                _ => {}
            }
        }
        Ok(Self { details, tensors })
    }
}

/// Whether it is a view of a storage outside the pickle, with a `requires_grad` that is off.
fn is_ordinary_tensor(graph: &Graph, saved: &Call) -> bool {
    let &[storage, _, _, _, Value::False, ..] = graph.arena.items(saved.args) else { return false };
    matches!(graph.arena.get(storage), Item::Call(id) if id.function == Value::None)
}

/// Whether it makes an array or a storage from bytes that are in the pickle.
fn holds_its_bytes(graph: &Graph, saved: &Call) -> bool {
    let function = graph.qualified(saved.function);
    ["numpy.", "dill.", "jax.", "torch.storage."].iter().any(|module| function.starts_with(module))
}

/// How one node of the arena is referred to.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// It saturates, since only one use and several differ.
    count: u8,
    /// Whether any use is not as a list's item or a mapping's value. Code that reads the graph may
    /// then look inside it, as it does in a call's arguments and state.
    is_inspected: bool,
}

/// Finds the lists and dicts that hold only plain data, and share no part with anything else.
struct DataFinder<'a> {
    graph: &'a Graph,
    uses: Vec<Uses>,
}

impl<'a> DataFinder<'a> {
    /// Deeper data is exported node by node, so that recursion here is bounded.
    const MAX_DEPTH: u32 = 8;
    /// Longer keys are left to Python, which charges for comparing them.
    const MAX_KEY_BYTES: usize = 256;
    /// A short tuple of scalars may be shared, since it is the same as a node and as a value.
    const MAX_SHARED_ITEMS: usize = 16;

    fn new(graph: &'a Graph, roots: &[Value]) -> crate::Result<Self> {
        let arena = &graph.arena;
        let mut finder = Self { graph, uses: filled(arena.nodes.len(), Uses::default())? };
        finder.count(roots, true);
        for index in 0..arena.nodes.len() as u32 {
            match arena.get(Value::Node(index)) {
                Item::List(items) => finder.count(items, false),
                Item::Dict(entries) => finder.count_entries(entries),
                Item::Tuple(items) | Item::Set { items, .. } => finder.count(items, true),
                _ => {}
            }
        }
        for (index, saved) in (0..).zip(&arena.calls) {
            finder.count(&[saved.function, saved.args], true);
            finder.count(saved.states(), true);
            finder.count(saved.items(), false);
            finder.count_entries(saved.entries());
            if let Meaning::Value(meant) = graph.meaning(Value::Call(index)) {
                finder.count(&[meant], true);
            }
        }
        Ok(finder)
    }

    fn count(&mut self, values: &[Value], is_inspected: bool) {
        for &value in values {
            if let Value::Node(index) = value {
                let uses = &mut self.uses[index as usize];
                uses.count = uses.count.saturating_add(1);
                uses.is_inspected |= is_inspected;
            }
        }
    }

    fn count_entries(&mut self, entries: &[Value]) {
        for pair in entries.chunks_exact(2) {
            self.count(&pair[..1], true);
            self.count(&pair[1..], false);
        }
    }

    fn uses(&self, value: Value) -> Uses {
        if let Value::Node(index) = value { self.uses[index as usize] } else { Uses::default() }
    }

    /// Whether a list or a dict can be exported as one `Data` node.
    fn is_data(&self, value: Value) -> bool {
        !self.uses(value).is_inspected && self.holds_data(value, Self::MAX_DEPTH)
    }

    fn holds_data(&self, container: Value, depth: u32) -> bool {
        let is_part = |&item: &Value| {
            self.is_constant(item)
                || (depth > 0 && self.uses(item).count == 1 && self.holds_data(item, depth - 1))
        };
        match self.graph.arena.get(container) {
            Item::List(items) | Item::Tuple(items) => items.iter().all(is_part),
            Item::Dict(entries) => {
                entries.chunks_exact(2).all(|pair| self.is_key(pair[0]) && is_part(&pair[1]))
            }
            _ => false,
        }
    }

    fn is_key(&self, value: Value) -> bool {
        match self.graph.arena.get(value) {
            Item::Text(text) => text.len() <= Self::MAX_KEY_BYTES,
            // Larger numbers can be chosen to share a hash.
            _ => matches!(value, Value::Small(_)),
        }
    }

    fn is_scalar(&self, value: Value) -> bool {
        let item = self.graph.arena.get(value);
        matches!(item, Item::None | Item::Bool(_) | Item::Int(_) | Item::Float(_) | Item::Text(_))
    }

    /// Whether it is a scalar, or a short tuple of them.
    fn is_constant(&self, value: Value) -> bool {
        match self.graph.arena.get(value) {
            Item::Tuple(items) => {
                items.len() <= Self::MAX_SHARED_ITEMS
                    && items.iter().all(|&item| self.is_scalar(item))
            }
            _ => self.is_scalar(value),
        }
    }
}

struct Exporter<'a, 'py> {
    graph: &'a Graph,
    nodes: Bound<'py, PyModule>,
    /// What stands for each saved tensor.
    leaves: &'a [Option<Object<'py>>],
    /// For each call. Those beyond its end give way to their meanings.
    details: &'a [Detail],
    /// Where plain data is to be built: its finder, and Python's class `Data`.
    data: Option<(&'a DataFinder<'a>, Object<'py>)>,
    /// The arena's nodes, and then all else that has been made.
    numbered: Vec<Option<Object<'py>>>,
    others: HashMap<Meaning, Object<'py>>,
    /// Mutable nodes start empty, which is how cycles close.
    unfilled: Vec<(Value, Object<'py>)>,
    count: usize,
    watch: Watch,
}

/// The nodes of some values, with every list and dict as a node too.
pub(super) fn export<'py>(
    py: Python<'py>,
    graph: &Graph,
    roots: &[Value],
    leaves: &[Option<Object<'py>>],
    details: &[Detail],
) -> PyResult<Bound<'py, PyList>> {
    Exporter::new(py, graph, leaves, details)?.run(roots)
}

/// As `export`, but with plain data built at once, in nodes of the class `Data`.
pub(super) fn export_compact<'py>(
    py: Python<'py>,
    graph: &Graph,
    roots: &[Value],
    leaves: &[Option<Object<'py>>],
    details: &[Detail],
) -> PyResult<Bound<'py, PyList>> {
    let finder = DataFinder::new(graph, roots)?;
    let mut exporter = Exporter::new(py, graph, leaves, details)?;
    exporter.data = Some((&finder, py.import("pthrs._graph.data")?.getattr("Data")?));
    exporter.run(roots)
}

impl<'a, 'py> Exporter<'a, 'py> {
    fn new(
        py: Python<'py>,
        graph: &'a Graph,
        leaves: &'a [Option<Object<'py>>],
        details: &'a [Detail],
    ) -> PyResult<Self> {
        Ok(Self {
            graph,
            nodes: py.import("pthrs._graph.nodes")?,
            leaves,
            details,
            data: None,
            numbered: filled(graph.arena.nodes.len(), None)?,
            others: HashMap::default(),
            unfilled: Vec::new(),
            count: 0,
            watch: Watch::new(),
        })
    }

    fn run(mut self, roots: &[Value]) -> PyResult<Bound<'py, PyList>> {
        let roots = self.list(roots)?;
        while let Some((value, shell)) = self.unfilled.pop() {
            self.fill(value, &shell)?;
        }
        Ok(roots)
    }

    fn detail(&self, value: Value) -> Detail {
        let Value::Call(index) = value else { return Detail::Meaning };
        self.details.get(index as usize).copied().unwrap_or(Detail::Meaning)
    }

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
            && self.detail(value) != Detail::Meaning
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
        if let Some(made) = self.made(wanted) {
            return Ok(made.clone());
        }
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

    /// Fail unless there is memory for one more small object.
    fn ensure_room(&mut self) -> PyResult<()> {
        self.watch.check()?;
        if self.count.is_multiple_of(BATCH) {
            probe(ROOM_FOR_BATCH)?;
        }
        self.count += 1;
        Ok(())
    }

    /// The Python value of some data, or of a part of it.
    fn build(&mut self, finder: &DataFinder, value: Value) -> PyResult<Object<'py>> {
        let py = self.nodes.py();
        self.ensure_room()?;
        match self.graph.arena.get(value) {
            Item::Int(number) => number.into_bound_py_any(py),
            Item::Float(number) => number.into_bound_py_any(py),
            Item::Dict(entries) => {
                let dict = PyDict::new(py);
                for pair in entries.chunks_exact(2) {
                    dict.set_item(self.build(finder, pair[0])?, self.build(finder, pair[1])?)?;
                }
                Ok(dict.into_any())
            }
            Item::List(items) => {
                Ok(list(py, items.iter().map(|&item| self.build(finder, item)))?.into_any())
            }
            Item::Tuple(items) if !finder.is_constant(value) => {
                let items = list(py, items.iter().map(|&item| self.build(finder, item)))?;
                Ok(items.as_sequence().to_tuple()?.into_any())
            }
            _ => self.object(value),
        }
    }

    /// A node. One that is mutable starts empty, and is left for `fill`.
    fn make(&mut self, meaning: Meaning) -> PyResult<Object<'py>> {
        let (graph, py) = (self.graph, self.nodes.py());
        self.ensure_room()?;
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
            Item::List(_) | Item::Dict(_)
                if self.data.as_ref().is_some_and(|(finder, _)| finder.is_data(value)) =>
            {
                let (finder, class) = self.data.clone().ok_or_else(malformed)?;
                return call(&class, (self.build(finder, value)?,));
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
            Item::Call(saved) => self.fill_call(value, saved, shell),
            _ => Ok(()),
        }
    }

    fn fill_call(&mut self, value: Value, saved: &Call, shell: &Object<'py>) -> PyResult<()> {
        let py = shell.py();
        shell.setattr(intern!(py, "function"), self.object(saved.function)?)?;
        let meaning = self.graph.meaning(value);
        if meaning != Meaning::Value(value) {
            shell.setattr(intern!(py, "_meaning"), (self.node(meaning)?,))?;
        }
        if self.detail(value) == Detail::Function {
            return shell.setattr(intern!(py, "args"), PyTuple::empty(py));
        }
        shell.setattr(intern!(py, "args"), self.object(saved.args)?)?;
        let lists = [
            (intern!(py, "items"), saved.items()),
            (intern!(py, "entries"), saved.entries()),
            (intern!(py, "states"), saved.states()),
        ];
        for (name, values) in lists.into_iter().filter(|(_, values)| !values.is_empty()) {
            shell.setattr(name, self.list(values)?)?;
        }
        if saved.keywords() > 0 {
            shell.setattr("keywords", saved.keywords())?;
        }
        Ok(())
    }
}
