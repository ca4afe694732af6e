//! The state and the argument readers that every handler of the vocabulary uses.

use std::ops::Range;

use foldhash::HashMap;

use super::layout::Embedded;
use super::vocabulary::{self, Callee};
use super::{Graph, Meaning, Storage, label, qualified};
use crate::error::{corrupt, expect, malformed, quote, unsupported};
use crate::limits::{Meter, Parsing, cost};
use crate::memory::{Growing, copied};
use crate::pickle::{self, Call, Cursor, Item, Node, Value};
use crate::record::Records;
use crate::record::{Header, Name, Record};
use crate::tensor::{Device, Dims, Tensor, View, check_axes};
use crate::{DType, Result};

/// Real files wrap a tensor three or four times.
const DEEPEST_WRAPPING: usize = 32;
const ARGUMENTS_READ: usize = 8;

/// A call's arguments, of which no handler needs more than the first few by position.
#[derive(Clone, Copy)]
pub(super) struct Args {
    /// The call being interpreted.
    pub call: u32,
    pub len: usize,
    first: [Value; ARGUMENTS_READ],
}

impl Args {
    #[inline]
    pub fn new(call: u32, values: &[Value]) -> Self {
        let first = std::array::from_fn(|index| values.get(index).copied().unwrap_or_default());
        Self { call, len: values.len(), first }
    }

    /// Those after the first.
    pub fn rest(&self) -> Self {
        Self { len: self.len.saturating_sub(1), ..Self::new(self.call, &self.first[1..]) }
    }

    /// The call standing for itself.
    pub fn inert(&self) -> Meaning {
        Meaning::Value(Value::Call(self.call))
    }
}

/// An argument that was not given is `None`.
impl std::ops::Index<usize> for Args {
    type Output = Value;

    fn index(&self, index: usize) -> &Value {
        &self.first[index]
    }
}

type FindStorage<'a> = Box<dyn Fn(&[u8]) -> Result<Storage> + 'a>;

/// Works out each call's meaning once, on demand.
pub(crate) struct Interpreter<'a> {
    pub graph: Graph,
    pub meter: Meter,
    /// The container's storage for a key. It fails if there is none to read.
    pub find_storage: Option<FindStorage<'a>>,
    /// What the bare keys of the TAR format stand for.
    pub keyed: HashMap<Name, u32>,
    /// Work on a string is done once, however many calls share it.
    pub(super) encoded: HashMap<Value, Option<Value>>,
    pub(super) embedded: HashMap<Value, Option<Embedded>>,
    /// The vocabulary's entry for each global, once it has been looked up.
    callees: Vec<Option<Callee>>,
    /// The calls being interpreted, outermost first.
    open: Vec<u32>,
    /// The calls that the pickles have made so far.
    calls: u64,
}

impl Interpreter<'_> {
    pub fn new(records: Records, parsing: &Parsing) -> Self {
        Self {
            graph: Graph { records, ..Graph::default() },
            meter: Meter::new(parsing),
            find_storage: None,
            keyed: HashMap::default(),
            encoded: HashMap::default(),
            embedded: HashMap::default(),
            callees: Vec::new(),
            open: Vec::new(),
            calls: 0,
        }
    }

    pub fn load(&mut self, cursor: &mut Cursor) -> Result<Value> {
        pickle::load(&mut self.graph.arena, &mut self.meter, cursor)
    }

    /// Interpret every call parsed since the last time.
    pub fn resolve_new(&mut self) -> Result<()> {
        let new = self.graph.meanings.len()..self.graph.arena.calls.len();
        self.calls += new.len() as u64;
        self.graph.meanings.try_reserve(new.len())?;
        self.graph.meanings.resize(new.end, None);
        // dill's calls for built-in types each add a global.
        self.callees.try_reserve(self.graph.arena.globals.len() + new.len())?;
        for index in new {
            self.meter.hold(0)?;
            self.resolve(Value::Call(index as u32))?;
        }
        Ok(())
    }

    /// The graph, and what is left for naming its tensors.
    pub fn finish(self) -> (Graph, Meter) {
        (self.graph, self.meter)
    }

    /// Note a tensor's axes. A table has room in every column for the most that any has.
    #[inline]
    pub fn widen(&mut self, axes: usize) -> Result<()> {
        check_axes(axes)?;
        if let Some(more @ 1..) = (axes as u64).checked_sub(self.meter.axes) {
            self.meter.axes += more;
            self.meter.hold(more * self.calls * cost::AXIS)?;
        }
        Ok(())
    }

    /// What a value stands for.
    #[inline]
    pub(super) fn resolve(&mut self, value: Value) -> Result<Meaning> {
        let Value::Call(index) = value else { return Ok(Meaning::Value(value)) };
        self.graph.meanings[index as usize].map_or_else(|| self.interpret(index), Ok)
    }

    fn interpret(&mut self, index: u32) -> Result<Meaning> {
        if self.open.len() >= DEEPEST_WRAPPING || self.open.contains(&index) {
            return Err(corrupt!("the pickle wraps a value in itself, or too deeply"));
        }
        self.open.push(index);
        let meaning = vocabulary::interpret(self, index);
        self.open.pop();
        self.graph.meanings[index as usize] = meaning.as_ref().ok().copied();
        meaning
    }

    /// The value that a value stands for. For a tensor that is its own call, which no reader of
    /// plain values accepts.
    #[inline]
    pub(super) fn value(&mut self, value: Value) -> Result<Value> {
        Ok(if let Meaning::Value(resolved) = self.resolve(value)? { resolved } else { value })
    }

    /// The unknown call that a value stands for, if it does.
    pub(super) fn unknown_call(&mut self, value: Value) -> Result<Option<Args>> {
        let Meaning::Value(Value::Call(index)) = self.resolve(value)? else { return Ok(None) };
        Ok(Some(self.args(index)))
    }

    #[inline]
    pub fn item(&self, value: Value) -> Item<'_> {
        self.graph.arena.get(value)
    }

    #[inline]
    pub(super) fn args(&self, call: u32) -> Args {
        Args::new(call, self.graph.arena.items(self.graph.arena.calls[call as usize].args))
    }

    pub(super) fn call(&self, args: &Args) -> &Call {
        &self.graph.arena.calls[args.call as usize]
    }

    pub(super) fn call_mut(&mut self, args: &Args) -> &mut Call {
        &mut self.graph.arena.calls[args.call as usize]
    }

    /// A call for this one to stand for: of another function, but with the same done to it.
    pub(super) fn restated(
        &mut self,
        args: &Args,
        function: Value,
        arguments: &[Value],
    ) -> Result<Args> {
        let tuple = self.graph.arena.tuple(arguments)?;
        let other = Args::new(self.graph.arena.calls.len() as u32, arguments);
        let call = self.call(args).restated(function, tuple)?;
        self.graph.meanings.try_push(Some(other.inert()))?;
        self.graph.arena.calls.try_push(call).map(|()| other)
    }

    /// As `restated`, with a tuple that is already made.
    pub(super) fn restated_with(
        &mut self,
        args: &Args,
        function: Value,
        tuple: Value,
    ) -> Result<Args> {
        let other = self.restated(args, function, &[])?;
        self.call_mut(&other).args = tuple;
        Ok(self.args(other.call))
    }

    pub(super) fn qualified(&mut self, value: Value) -> Result<String> {
        self.value(value).map(|value| qualified(&self.graph.arena, value))
    }

    /// The vocabulary's entry for a value that is a global.
    #[inline]
    pub(super) fn look_up(&mut self, value: Value) -> Callee {
        let Value::Global(index) = value else { return Callee::Unknown };
        if self.callees.len() <= index as usize {
            self.callees.resize(self.graph.arena.globals.len(), None);
        }
        *self.callees[index as usize]
            .get_or_insert_with(|| Callee::of(&qualified(&self.graph.arena, value)))
    }

    pub(super) fn label(&self, value: Value) -> Option<&[u8]> {
        label(self.item(value))
    }

    pub fn device(&self, value: Value) -> Device {
        match self.label(value) {
            None | Some(b"" | b"cpu") => Device::Cpu,
            Some(b"meta") => Device::Meta,
            Some(_) => Device::Named(value),
        }
    }

    #[inline]
    pub fn integer(&self, value: Value) -> Result<i64> {
        integer(self.item(value))
    }

    pub(super) fn sequence(&mut self, value: Value) -> Result<&[Value]> {
        let value = self.value(value)?;
        sequence(self.item(value))
    }

    /// Copying is charged for, since one list can be given to any number of calls.
    pub(super) fn copy_sequence(&mut self, value: Value) -> Result<Vec<Value>> {
        let value = self.value(value)?;
        let items = sequence(self.graph.arena.get(value))?;
        self.meter.steps(items.len() as u64).and_then(|()| copied(items))
    }

    /// The keys and values of a dict, or `None` for anything else.
    pub(super) fn copy_entries(&mut self, value: Value) -> Result<Option<Vec<Value>>> {
        let value = self.value(value)?;
        let Item::Dict(entries) = self.graph.arena.get(value) else { return Ok(None) };
        self.meter.steps(entries.len() as u64).and_then(|()| copied(entries).map(Some))
    }

    pub(super) fn fields(&mut self, value: Value) -> Result<HashMap<Option<Name>, Value>> {
        let entries = self.copy_entries(value)?.ok_or_else(|| malformed("a dict"))?;
        let field = |pair: &[Value]| (self.label(pair[0]).map(Name::from_slice), pair[1]);
        Ok(entries.chunks_exact(2).map(field).collect())
    }

    #[inline]
    pub(super) fn sizes(&mut self, value: Value) -> Result<Dims> {
        let value = self.value(value)?;
        let items = sequence(self.item(value))?;
        check_axes(items.len())?;
        let mut sizes = Dims::new();
        for &item in items {
            sizes.push(self.integer(item)?);
        }
        self.widen(sizes.len())?;
        Ok(sizes)
    }

    pub(super) fn dtype(&mut self, value: Value) -> Result<DType> {
        let name = self.qualified(value)?;
        let short = name.strip_prefix("torch.").ok_or_else(|| malformed("a dtype"))?;
        DType::from_name(short).ok_or_else(|| unsupported!("its dtype {} is unknown", quote(&name)))
    }

    #[inline]
    pub(super) fn tensor(&mut self, value: Value) -> Result<u32> {
        let Meaning::Tensor(index) = self.resolve(value)? else {
            return Err(malformed("a tensor"));
        };
        Ok(index)
    }

    /// A copy of a tensor that is neither quantized nor nested, to make another from.
    pub(super) fn unencoded(&self, index: u32) -> Result<Tensor> {
        let tensor = self.graph.tensor(index);
        expect(tensor.encoding.is_none(), "a plain tensor")?;
        Ok(Tensor { is_storage: false, ..tensor.clone() })
    }

    /// The view of a tensor whose stored values are its values.
    pub(super) fn plain_view(&mut self, value: Value) -> Result<View> {
        let index = self.tensor(value)?;
        let tensor = self.graph.tensor(index);
        tensor.place.as_ref().map_err(|problem| problem.error())?;
        tensor.plain().and_then(|_| tensor.view()).ok_or_else(|| malformed("a plain tensor"))
    }

    #[inline]
    pub fn add(&mut self, tensor: Tensor) -> Result<u32> {
        self.graph.tensors.try_push(tensor)?;
        Ok(self.graph.tensors.len() as u32 - 1)
    }

    /// A handler's result that is a new tensor.
    #[inline]
    pub(super) fn made(&mut self, tensor: Tensor) -> Result<Meaning> {
        self.add(tensor).map(Meaning::Tensor)
    }

    /// A handler's result that is a new plain value.
    pub(super) fn built(&mut self, node: Node) -> Result<Meaning> {
        self.graph.arena.add(node).map(Meaning::Value)
    }

    /// A new value with this meaning.
    pub(super) fn standing_for(&mut self, meaning: Meaning) -> Result<Value> {
        let args = self.graph.arena.tuple(&[])?;
        self.graph.meanings.try_push(Some(meaning))?;
        self.graph.arena.call(Value::None, args)
    }

    /// A storage of its own, in bytes of the heap.
    pub fn inline(&mut self, span: Range<usize>) -> Result<Storage> {
        let (name, size) = (self.graph.records.len().to_string(), span.len() as u64);
        let record = Record {
            header: Header::Inline,
            ..Record::bare(name.as_bytes(), span.start as u64, size)
        };
        Ok(Storage::whole(self.graph.records.push(record)?, size, false))
    }
}

#[inline]
pub(super) fn integer(item: Item) -> Result<i64> {
    if let Item::Int(number) = item { Ok(number) } else { Err(malformed("a 64-bit integer")) }
}

#[inline]
pub(super) fn sequence(item: Item<'_>) -> Result<&[Value]> {
    match item {
        Item::Tuple(items) | Item::List(items) => Ok(items),
        _ => Err(malformed("a tuple or a list")),
    }
}
