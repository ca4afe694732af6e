//! Inert values, held flat and referred to by handle, so that freeing them never recurses.

use std::ops::Range;

use num_bigint::BigInt;

use crate::Result;
use crate::memory::{Growing, append, copied};

/// A small value, or a handle to one in an arena. Equal handles are the same object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    #[default]
    None,
    True,
    False,
    /// An integer that fits, and is not negative.
    Small(u32),
    Node(u32),
    Global(u32),
    Call(u32),
}

/// Strings are ranges of the heap, and tuples ranges of one shared list.
#[derive(Debug)]
pub(crate) enum Node {
    Int(i64),
    Big(Box<BigInt>),
    Float(f64),
    Text(Range<usize>),
    OldText(Range<usize>),
    Bytes(Range<usize>),
    ByteArray(Range<usize>),
    Tuple(Range<usize>),
    List(Vec<Value>),
    Dict(Vec<Value>),
    Set(Vec<Value>),
    FrozenSet(Vec<Value>),
}

/// What a handle refers to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Item<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// An integer that does not fit 64 bits.
    Big(&'a BigInt),
    Float(f64),
    /// UTF-8, in which lone surrogates are allowed.
    Text(&'a [u8]),
    /// A Python 2 `str`: text or binary data, and only its use tells which.
    OldText(&'a [u8]),
    Bytes(&'a [u8]),
    ByteArray(&'a [u8]),
    Tuple(&'a [Value]),
    List(&'a [Value]),
    /// Keys and values in turn. Keys may repeat.
    Dict(&'a [Value]),
    Set {
        items: &'a [Value],
        frozen: bool,
    },
    /// The module and the name, both text.
    Global([Value; 2]),
    Call(&'a Call),
}

/// A call that was not made. A persistent id has no function, and the id as its one argument.
#[derive(Debug)]
pub(crate) struct Call {
    pub function: Value,
    /// A tuple.
    pub args: Value,
    /// The opcode that made it: OBJ for INST too, and BINPERSID for PERSID.
    opcode: u8,
    /// What its last BUILD gave it.
    state: Option<Value>,
    changes: Option<Box<Changes>>,
}

/// What few calls have, and so is kept apart.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub items: Vec<Value>,
    pub entries: Vec<Value>,
    /// How many of `entries`, from the first, are keyword arguments instead.
    pub keywords: usize,
    /// What each BUILD gave it, if there were several.
    states: Vec<Value>,
}

impl Call {
    pub fn opcode(&self) -> u8 {
        self.opcode
    }

    pub fn set_opcode(&mut self, opcode: u8) {
        self.opcode = opcode;
    }

    pub fn keywords(&self) -> usize {
        self.changes.as_ref().map_or(0, |changes| changes.keywords)
    }

    /// What each BUILD gave it.
    pub fn states(&self) -> &[Value] {
        match &self.changes {
            Some(changes) if !changes.states.is_empty() => &changes.states,
            _ => self.state.as_slice(),
        }
    }

    /// Record a BUILD.
    #[inline]
    pub fn add_state(&mut self, state: Value) -> Result<()> {
        let Some(earlier) = self.state.replace(state) else { return Ok(()) };
        let states = &mut self.changes().states;
        if states.is_empty() {
            states.try_push(earlier)?;
        }
        states.try_push(state)
    }

    /// Give it this state, or none, in place of all that it had.
    pub fn set_state(&mut self, state: Option<Value>) {
        self.state = state;
        if let Some(changes) = &mut self.changes {
            changes.states.clear();
        }
    }

    /// A call of another function, with the same done to it.
    pub fn restated(&self, function: Value, args: Value) -> Result<Self> {
        let mut call = Self { function, args, changes: None, ..*self };
        if let Some(changes) = &self.changes {
            *call.changes() = Changes {
                items: copied(&changes.items)?,
                entries: copied(&changes.entries)?,
                keywords: changes.keywords,
                states: copied(&changes.states)?,
            };
        }
        Ok(call)
    }

    pub fn items(&self) -> &[Value] {
        self.changes.as_ref().map_or(&[], |changes| &changes.items)
    }

    pub fn entries(&self) -> &[Value] {
        self.changes.as_ref().map_or(&[], |changes| &changes.entries)
    }

    pub fn state(&self) -> Value {
        self.state.unwrap_or_default()
    }

    pub fn changes(&mut self) -> &mut Changes {
        self.changes.get_or_insert_default()
    }
}

/// What the pickles of one checkpoint have built.
#[derive(Debug, Default)]
pub(crate) struct Arena {
    pub nodes: Vec<Node>,
    pub calls: Vec<Call>,
    pub globals: Vec<[Value; 2]>,
    pub heap: Vec<u8>,
    /// The calls whose results were popped.
    pub effects: Vec<Value>,
    /// The highest declared.
    pub protocol: u8,
    tuples: Vec<Value>,
}

impl Arena {
    #[inline(always)]
    pub fn add(&mut self, node: Node) -> Result<Value> {
        self.nodes.try_push(node)?;
        Ok(Value::Node(self.nodes.len() as u32 - 1))
    }

    #[inline]
    pub fn int(&mut self, number: i64) -> Result<Value> {
        u32::try_from(number).map_or_else(|_| self.add(Node::Int(number)), |n| Ok(Value::Small(n)))
    }

    pub fn big(&mut self, number: BigInt) -> Result<Value> {
        match i64::try_from(&number) {
            Ok(number) => self.int(number),
            Err(_) => self.add(Node::Big(Box::new(number))),
        }
    }

    #[inline(always)]
    pub fn tuple(&mut self, items: &[Value]) -> Result<Value> {
        let start = self.tuples.len();
        append(&mut self.tuples, items)?;
        self.add(Node::Tuple(start..self.tuples.len()))
    }

    #[inline(always)]
    pub fn call(&mut self, function: Value, args: Value) -> Result<Value> {
        let opcode = if function == Value::None { b'Q' } else { b'R' };
        self.calls.try_push(Call { function, args, opcode, state: None, changes: None })?;
        Ok(Value::Call(self.calls.len() as u32 - 1))
    }

    pub fn global(&mut self, module: Value, name: Value) -> Result<Value> {
        self.globals.try_push([module, name])?;
        Ok(Value::Global(self.globals.len() as u32 - 1))
    }

    /// A string of one kind or another, copied to the heap.
    pub fn string(&mut self, bytes: &[u8], kind: fn(Range<usize>) -> Node) -> Result<Value> {
        append(&mut self.heap, bytes)?;
        self.add(kind(self.heap.len() - bytes.len()..self.heap.len()))
    }

    /// Where in the heap a string of any kind is. Anything else is empty.
    pub fn span(&self, value: Value) -> Range<usize> {
        let Value::Node(index) = value else { return 0..0 };
        match &self.nodes[index as usize] {
            Node::Text(span) | Node::OldText(span) | Node::Bytes(span) | Node::ByteArray(span) => {
                span.clone()
            }
            _ => 0..0,
        }
    }

    pub fn bytes(&self, value: Value) -> &[u8] {
        &self.heap[self.span(value)]
    }

    /// A tuple's items. Anything else has none.
    #[inline]
    pub fn items(&self, tuple: Value) -> &[Value] {
        if let Item::Tuple(items) = self.get(tuple) { items } else { &[] }
    }

    #[inline(always)]
    pub fn get(&self, value: Value) -> Item<'_> {
        let bytes = |span: &Range<usize>| &self.heap[span.clone()];
        match value {
            Value::None => Item::None,
            Value::True => Item::Bool(true),
            Value::False => Item::Bool(false),
            Value::Small(number) => Item::Int(number.into()),
            Value::Call(index) => Item::Call(&self.calls[index as usize]),
            Value::Global(index) => Item::Global(self.globals[index as usize]),
            Value::Node(index) => match &self.nodes[index as usize] {
                Node::Int(number) => Item::Int(*number),
                Node::Big(number) => Item::Big(number),
                Node::Float(number) => Item::Float(*number),
                Node::Text(span) => Item::Text(bytes(span)),
                Node::OldText(span) => Item::OldText(bytes(span)),
                Node::Bytes(span) => Item::Bytes(bytes(span)),
                Node::ByteArray(span) => Item::ByteArray(bytes(span)),
                Node::Tuple(span) => Item::Tuple(&self.tuples[span.clone()]),
                Node::List(items) => Item::List(items),
                Node::Dict(entries) => Item::Dict(entries),
                Node::Set(items) => Item::Set { items, frozen: false },
                Node::FrozenSet(items) => Item::Set { items, frozen: true },
            },
        }
    }

    /// The module and the name of each global that the pickles named.
    pub fn named_globals(&self) -> impl Iterator<Item = [&[u8]; 2]> {
        // A global that a later pass made is marked by a module that is not Python 3 text.
        let named =
            self.globals.iter().filter(|[module, _]| matches!(self.get(*module), Item::Text(_)));
        named.map(|parts| parts.map(|part| self.bytes(part)))
    }
}
