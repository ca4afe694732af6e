//! Every opcode of protocols 0 to 5, under its name in Python's `pickletools`.

use std::ops::Range;

use foldhash::HashMap;
use num_bigint::BigInt;

use super::{Arena, Cursor, Item, Node, Value, literals};
use crate::error::{corrupt, unsupported};
use crate::limits::{Meter, cost};
use crate::memory::{Growing, append, copied};
use crate::{Error, Result};

const LONGEST_GLOBAL: usize = 1000;

/// What each opcode counts towards `max_memory`.
static COSTS: [u16; 256] = {
    let kinds: [(&[u8], u64); 3] = [
        (b"JGFIUT\x8c\x8dXCB\x8e\x96SV", cost::SCALAR),
        (b"\x85\x86\x87t]}\x8fld\x91c\x93\x82\x83\x84L\x8a\x8b", cost::CONTAINER),
        (b"R\x81\x92ioPQ", cost::CALL),
    ];
    let (mut costs, mut kind) = ([cost::OPCODE as u16; 256], 0);
    while kind < kinds.len() {
        let (mut opcodes, cost) = kinds[kind];
        while let [opcode, rest @ ..] = opcodes {
            (costs[*opcode as usize], opcodes) = (cost as u16, rest);
        }
        kind += 1;
    }
    costs
};

/// Run one pickle, and leave the cursor after it.
pub(crate) fn load(arena: &mut Arena, meter: &mut Meter, cursor: &mut Cursor) -> Result<Value> {
    let (stack, marks, memo) = Default::default();
    let empty_tuple = arena.tuple(&[])?;
    Machine { arena, meter, cursor, stack, marks, floor: 0, memo, empty_tuple }.run()
}

/// Picklers number their entries from 0 or 1. Any other index costs no more than those do.
#[derive(Default)]
struct Memo {
    dense: Vec<Option<Value>>,
    sparse: HashMap<u64, Value>,
    len: u64,
}

impl Memo {
    #[inline(always)]
    fn put(&mut self, index: u64, value: Value) -> Result<()> {
        let next = self.dense.len() as u64;
        let previous = if index < next {
            self.dense[index as usize].replace(value)
        } else if index <= next + 1 && self.sparse.is_empty() {
            if index > next {
                self.dense.try_push(None)?;
            }
            self.dense.try_push(Some(value))?;
            None
        } else {
            self.sparse.try_reserve(1)?;
            self.sparse.insert(index, value)
        };
        self.len += u64::from(previous.is_none());
        Ok(())
    }

    #[inline(always)]
    fn get(&self, index: u64) -> Option<Value> {
        match usize::try_from(index).ok().and_then(|index| self.dense.get(index)) {
            Some(entry) => *entry,
            None => self.sparse.get(&index).copied(),
        }
    }
}

#[derive(Clone, Copy)]
enum Addition {
    Items,
    Entries,
    Members,
}

struct Machine<'a, 'c> {
    arena: &'a mut Arena,
    meter: &'a mut Meter,
    cursor: &'a mut Cursor<'c>,
    stack: Vec<Value>,
    /// The latest mark, below which nothing may be popped, and those before it.
    floor: usize,
    marks: Vec<usize>,
    memo: Memo,
    empty_tuple: Value,
}

impl Machine<'_, '_> {
    fn run(&mut self) -> Result<Value> {
        loop {
            let opcode = self.cursor.number(1)? as u8;
            self.meter.opcodes.spend(1)?;
            self.meter.hold(COSTS[usize::from(opcode)].into())?;
            let value = match opcode {
                b'.' => return self.pop(),                                          // STOP
                b'N' => Value::None,                                                // NONE
                0x88 => Value::True,                                                // NEWTRUE
                0x89 => Value::False,                                               // NEWFALSE
                b'J' => self.arena.int((self.cursor.number(4)? as i32).into())?,    // BININT
                b'K' => Value::Small(self.cursor.number(1)? as u32),                // BININT1
                b'M' => Value::Small(self.cursor.number(2)? as u32),                // BININT2
                0x8A => self.binary_integer(1)?,                                    // LONG1
                0x8B => self.binary_integer(4)?,                                    // LONG4
                b'G' => self.binary_float()?,                                       // BINFLOAT
                b'I' | b'L' | b'F' => self.line(opcode)?, // INT, LONG, FLOAT
                b'S' | b'V' => self.line(opcode)?,        // STRING, UNICODE
                b'U' => self.counted(1, Node::OldText)?,  // SHORT_BINSTRING
                b'T' => self.counted(4, Node::OldText)?,  // BINSTRING
                0x8C => self.text(1)?,                    // SHORT_BINUNICODE
                b'X' => self.text(4)?,                    // BINUNICODE
                0x8D => self.text(8)?,                    // BINUNICODE8
                b'C' => self.counted(1, Node::Bytes)?,    // SHORT_BINBYTES
                b'B' => self.counted(4, Node::Bytes)?,    // BINBYTES
                0x8E => self.counted(8, Node::Bytes)?,    // BINBYTES8
                0x96 => self.counted(8, Node::ByteArray)?, // BYTEARRAY8
                b')' => self.empty_tuple,                 // EMPTY_TUPLE
                0x85..=0x87 => self.tuple(self.last(usize::from(opcode - 0x84))?)?, // TUPLE1 to 3
                b't' => self.marked().and_then(|at| self.tuple(at))?, // TUPLE
                b']' => self.arena.add(Node::List(Vec::new()))?, // EMPTY_LIST
                b'}' => self.arena.add(Node::Dict(Vec::new()))?, // EMPTY_DICT
                0x8F => self.arena.add(Node::Set(Vec::new()))?, // EMPTY_SET
                b'l' => self.collect(Node::List)?,        // LIST
                b'd' => self.collect(Node::Dict)?,        // DICT
                0x91 => self.collect(Node::FrozenSet)?,   // FROZENSET
                b'2' => self.top()?,                      // DUP
                b'g' => self.memo_index().and_then(|i| self.get(i))?, // GET
                b'h' => self.cursor.number(1).and_then(|i| self.get(i))?, // BINGET
                b'j' => self.cursor.number(4).and_then(|i| self.get(i))?, // LONG_BINGET
                b'c' => self.named_by_lines()?,           // GLOBAL
                0x93 => self.pop_pair().and_then(|pair| self.named(pair))?, // STACK_GLOBAL
                0x82..=0x84 => self.extension(1 << (opcode - 0x82))?, // EXT1, EXT2, EXT4
                b'R' => self.pop_pair().and_then(|pair| self.call(pair))?, // REDUCE
                0x81 => self.pop_pair().and_then(|pair| self.object(pair, opcode))?, // NEWOBJ
                0x92 => self.call_with_keywords()?,       // NEWOBJ_EX
                b'i' | b'o' => self.instance(opcode == b'i')?, // INST, OBJ
                b'P' => self.text_line().and_then(|id| self.persistent(id))?, // PERSID
                b'Q' => self.pop().and_then(|id| self.persistent(id))?, // BINPERSID
                _ => {
                    self.act(opcode)?;
                    continue;
                }
            };
            self.stack.try_push(value)?;
        }
    }

    /// The opcodes that push nothing.
    #[inline(always)]
    fn act(&mut self, opcode: u8) -> Result<()> {
        use Addition::{Entries, Items, Members};
        match opcode {
            0x80 => self.protocol(),                                         // PROTO
            0x95 => self.cursor.number(8).and_then(|n| self.cursor.need(n)), // FRAME
            b'(' => self.mark(),                                             // MARK
            b'0' if self.stack.len() > self.floor => self.discard(),         // POP
            b'0' | b'1' => self.marked().map(|at| self.stack.truncate(at)),  // POP_MARK
            b'p' => self.memo_index().and_then(|i| self.put(i)),             // PUT
            b'q' => self.cursor.number(1).and_then(|i| self.put(i)),         // BINPUT
            b'r' => self.cursor.number(4).and_then(|i| self.put(i)),         // LONG_BINPUT
            0x94 => self.put(self.memo.len),                                 // MEMOIZE
            b'a' => self.extend(self.last(1)?, Items),                       // APPEND
            b'e' => self.marked().and_then(|at| self.extend(at, Items)),     // APPENDS
            b's' => self.extend(self.last(2)?, Entries),                     // SETITEM
            b'u' => self.marked().and_then(|at| self.extend(at, Entries)),   // SETITEMS
            0x90 => self.marked().and_then(|at| self.extend(at, Members)),   // ADDITEMS
            b'b' => self.build(),                                            // BUILD
            0x98 => self.top().map(drop),                                    // READONLY_BUFFER
            // NEXT_BUFFER
            0x97 => Err(unsupported!("the pickle keeps its buffers out of band, not in this file")),
            _ => Err(self.fault(&format!("unknown opcode 0x{opcode:02x}"))),
        }
    }

    #[cold]
    fn fault(&self, why: &str) -> Error {
        corrupt!("the pickle is damaged before byte {}: {why}", self.cursor.position())
    }

    fn protocol(&mut self) -> Result<()> {
        match self.cursor.number(1)? {
            version @ 0..=5 => {
                self.arena.protocol = self.arena.protocol.max(version as u8);
                Ok(())
            }
            version => Err(unsupported!("pickle protocol {version} is unknown")),
        }
    }

    // The stack and the memo

    fn mark(&mut self) -> Result<()> {
        self.marks.try_push(std::mem::replace(&mut self.floor, self.stack.len()))
    }

    /// Remove the latest mark, and give where it was.
    #[inline(always)]
    fn marked(&mut self) -> Result<usize> {
        let below = self.marks.pop().ok_or_else(|| self.fault("a mark is missing"))?;
        Ok(std::mem::replace(&mut self.floor, below))
    }

    /// Where the last few values start.
    #[inline(always)]
    fn last(&self, count: usize) -> Result<usize> {
        if self.stack.len() < self.floor + count {
            return Err(self.fault("the stack is empty"));
        }
        Ok(self.stack.len() - count)
    }

    #[inline(always)]
    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    #[inline(always)]
    fn pop(&mut self) -> Result<Value> {
        let value = self.top()?;
        self.stack.pop();
        Ok(value)
    }

    fn discard(&mut self) -> Result<()> {
        let value = self.pop()?;
        if matches!(value, Value::Call(_)) { self.arena.effects.try_push(value) } else { Ok(()) }
    }

    #[inline(always)]
    fn pop_pair(&mut self) -> Result<[Value; 2]> {
        let second = self.pop()?;
        Ok([self.pop()?, second])
    }

    fn memo_index(&mut self) -> Result<u64> {
        let index =
            literals::integer(&self.cursor.line(self.meter)?).and_then(|n| i64::try_from(n).ok());
        let index = index.and_then(|index| u64::try_from(index).ok());
        index.ok_or_else(|| self.fault("a memo index is out of range"))
    }

    #[inline(always)]
    fn put(&mut self, index: u64) -> Result<()> {
        self.top().and_then(|value| self.memo.put(index, value))
    }

    #[inline(always)]
    fn get(&self, index: u64) -> Result<Value> {
        self.memo
            .get(index)
            .ok_or_else(|| self.fault(&format!("memo entry {index} was never stored")))
    }

    // Literals

    #[inline(always)]
    fn span(&mut self, width: usize) -> Result<Range<usize>> {
        let length = self.cursor.number(width)?;
        self.cursor.need(length)?;
        self.meter.hold(length)?;
        self.cursor.append_to(length, &mut self.arena.heap)
    }

    fn counted(&mut self, width: usize, kind: fn(Range<usize>) -> Node) -> Result<Value> {
        self.span(width).and_then(|span| self.arena.add(kind(span)))
    }

    #[inline(always)]
    fn check_text(&self, bytes: &[u8]) -> Result<()> {
        if literals::is_text(bytes) {
            Ok(())
        } else {
            Err(self.fault("a string is not valid text"))
        }
    }

    #[inline(always)]
    fn text(&mut self, width: usize) -> Result<Value> {
        let span = self.span(width)?;
        self.check_text(&self.arena.heap[span.clone()])?;
        self.arena.add(Node::Text(span))
    }

    fn text_line(&mut self) -> Result<Value> {
        let line = self.cursor.line(self.meter)?;
        self.check_text(&line).and_then(|()| self.arena.string(&line, Node::Text))
    }

    fn binary_integer(&mut self, width: usize) -> Result<Value> {
        let span = self.span(width)?;
        self.meter.ensure(span.len() as u64 * cost::DECODED_BYTE)?;
        let number = BigInt::from_signed_bytes_le(&self.arena.heap[span.clone()]);
        self.arena.heap.truncate(span.start);
        self.arena.big(number)
    }

    fn binary_float(&mut self) -> Result<Value> {
        let bits = self.cursor.number(8)?.swap_bytes();
        self.arena.add(Node::Float(f64::from_bits(bits)))
    }

    /// The literals of protocol 0, which each take a line.
    fn line(&mut self, opcode: u8) -> Result<Value> {
        let (line, arena) = (self.cursor.line(self.meter)?, &mut *self.arena);
        let value = match (opcode, &line[..]) {
            (b'S', _) => literals::quoted(&line).map(|bytes| arena.string(&bytes, Node::OldText)),
            (b'V', _) => literals::raw_unicode(&line).map(|text| arena.string(&text, Node::Text)),
            (b'F', _) => literals::float(&line).map(|number| arena.add(Node::Float(number))),
            (b'I', b"00") => Some(Ok(Value::False)),
            (b'I', b"01") => Some(Ok(Value::True)),
            (b'L', [digits @ .., b'L']) | (_, digits) => {
                literals::integer(digits).map(|n| arena.big(n))
            }
        };
        value.ok_or_else(|| self.fault("a number or a string is malformed"))?
    }

    // Containers

    #[inline(always)]
    fn tuple(&mut self, at: usize) -> Result<Value> {
        let tuple = self.arena.tuple(&self.stack[at..]);
        self.stack.truncate(at);
        tuple
    }

    fn collect(&mut self, kind: fn(Vec<Value>) -> Node) -> Result<Value> {
        let at = self.marked()?;
        let items = copied(&self.stack[at..])?;
        self.stack.truncate(at);
        match kind(items) {
            Node::Dict(entries) if entries.len() % 2 == 1 => Err(self.fault("a key has no value")),
            node => self.arena.add(node),
        }
    }

    /// Move the values from `at` on into the one before them.
    fn extend(&mut self, at: usize, addition: Addition) -> Result<()> {
        if at <= self.floor {
            return Err(self.fault("the stack is empty"));
        }
        if matches!(addition, Addition::Entries) && (self.stack.len() - at) % 2 == 1 {
            return Err(self.fault("a key has no value"));
        }
        let target = match (self.stack[at - 1], addition) {
            (Value::Call(index), Addition::Entries) => {
                Some(&mut self.arena.calls[index as usize].changes().entries)
            }
            (Value::Call(index), _) => Some(&mut self.arena.calls[index as usize].changes().items),
            (Value::Node(index), _) => match (&mut self.arena.nodes[index as usize], addition) {
                (Node::List(values), Addition::Items)
                | (Node::Dict(values), Addition::Entries)
                | (Node::Set(values), Addition::Members) => Some(values),
                _ => None,
            },
            _ => None,
        };
        let added = target.map(|values| append(values, &self.stack[at..]));
        self.stack.truncate(at);
        added.ok_or_else(|| self.fault("items are added to something that cannot hold them"))?
    }

    // Globals and calls, all inert

    fn named(&mut self, [module, name]: [Value; 2]) -> Result<Value> {
        match (self.arena.get(module), self.arena.get(name)) {
            (Item::Text(one), Item::Text(two)) if one.len() + two.len() <= LONGEST_GLOBAL => {
                self.meter.hold((one.len() + two.len()) as u64)?;
                self.arena.global(module, name)
            }
            _ => Err(self.fault("a global's name is not text, or is too long")),
        }
    }

    fn named_by_lines(&mut self) -> Result<Value> {
        let parts = [self.text_line()?, self.text_line()?];
        self.named(parts)
    }

    fn extension(&mut self, width: usize) -> Result<Value> {
        let name = format!("extension_{}", self.cursor.number(width)?);
        let [module, name] =
            ["copyreg", &name].map(|text| self.arena.string(text.as_bytes(), Node::Text));
        self.named([module?, name?])
    }

    #[inline(always)]
    fn call(&mut self, [function, args]: [Value; 2]) -> Result<Value> {
        if !matches!(function, Value::Global(_) | Value::Call(_)) {
            return Err(self.fault("something that is not a class or a function is called"));
        }
        // TorchScript once passed an enum's value bare.
        let is_tuple = matches!(self.arena.get(args), Item::Tuple(_));
        let args = if is_tuple { args } else { self.arena.tuple(&[args])? };
        self.arena.call(function, args)
    }

    fn object(&mut self, pair: [Value; 2], opcode: u8) -> Result<Value> {
        let call = self.call(pair)?;
        if let Value::Call(index) = call {
            self.arena.calls[index as usize].set_opcode(opcode);
        }
        Ok(call)
    }

    fn call_with_keywords(&mut self) -> Result<Value> {
        let (keywords, pair) = (self.pop()?, self.pop_pair()?);
        let call = self.object(pair, 0x92)?;
        if let (Item::Dict(entries), Value::Call(index)) = (self.arena.get(keywords), call) {
            self.meter.opcodes.spend(entries.len() as u64)?;
            self.meter.hold(entries.len() as u64 * cost::OPCODE)?;
            let entries = copied(entries)?;
            let changes = self.arena.calls[index as usize].changes();
            (changes.keywords, changes.entries) = (entries.len(), entries);
        }
        Ok(call)
    }

    fn instance(&mut self, named_inline: bool) -> Result<Value> {
        let named = named_inline.then(|| self.named_by_lines()).transpose()?;
        let at = self.marked()?;
        let args = self.tuple(self.stack.len().min(at + usize::from(!named_inline)))?;
        let class = named.or_else(|| self.stack.drain(at..).next());
        self.object([class.unwrap_or_default(), args], b'o')
    }

    #[inline(always)]
    fn persistent(&mut self, id: Value) -> Result<Value> {
        let args = self.arena.tuple(&[id])?;
        self.arena.call(Value::None, args)
    }

    fn build(&mut self) -> Result<()> {
        let state = self.pop()?;
        let Value::Call(index) = self.top()? else {
            return Err(self.fault("state is given to something that is not an object"));
        };
        self.arena.calls[index as usize].add_state(state)
    }
}
