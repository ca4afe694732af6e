//! The legacy stream's layout: five pickles, then each storage behind its element count.

use std::ops::Range;

use foldhash::HashMap;
use num_bigint::BigInt;

use super::interpreter::Args;
use super::storages::StorageId;
use super::{Interpreter, Meaning, label, storage_key};
use crate::error::{corrupt, expect, malformed, quote};
use crate::limits::Meter;
use crate::memory::Growing;
use crate::pickle::{self, Arena, Cursor, Item, Node, Value};
use crate::record::{Header, Record};
use crate::source::Span;
use crate::{DType, Error, Result};

const MAGIC: u128 = 0x1950_A86A_20F9_469C_FC6C;
const VERSION: i64 = 1001;

pub(crate) struct Stream {
    pub root: Value,
    pub records: Vec<Record>,
    pub end: u64,
}

pub(crate) fn is_magic(item: Item) -> bool {
    matches!(item, Item::Big(number) if *number == BigInt::from(MAGIC))
}

fn storage_id(arena: &Arena, value: Value) -> Result<Option<StorageId>> {
    match arena.get(value) {
        Item::Call(call) if call.function == Value::None => {
            StorageId::parse(arena, arena.items(call.args)[0], None)
        }
        _ => Ok(None),
    }
}

/// The stream, from just after its magic number.
pub(crate) fn read(arena: &mut Arena, meter: &mut Meter, cursor: &mut Cursor) -> Result<Stream> {
    let version = pickle::load(arena, meter, cursor)?;
    if !matches!(arena.get(version), Item::Int(VERSION)) {
        return Err(corrupt!("the legacy stream's version is not {VERSION}"));
    }
    // The saving machine's byte order and type sizes affect nothing.
    pickle::load(arena, meter, cursor)?;
    let root = pickle::load(arena, meter, cursor)?;
    let mut declared = HashMap::default();
    for index in 0..arena.calls.len() as u32 {
        if let Some(id) = storage_id(arena, Value::Call(index))? {
            meter.hold(0)?;
            declared.try_reserve(1)?;
            declared.entry(id.key.clone()).or_insert(id);
        }
    }
    let keys = pickle::load(arena, meter, cursor)?;
    let Item::List(keys) = arena.get(keys) else { return Err(malformed("a list of storage keys")) };

    let (mut records, mut at) = (Vec::new(), cursor.position());
    for &key in keys {
        let key = storage_key(arena.get(key))?;
        let unknown = || corrupt!("storage {} is unused or listed twice", quote(&key));
        let id = declared.remove(&key).ok_or_else(unknown)?;
        let end = id.size().saturating_add(at + 8);
        if end > cursor.end() {
            return Err(Error::cut_short(end));
        }
        let header = Header::Count(id.elements as u64);
        meter.hold(0)?;
        records.try_push(Record { end, header, ..Record::bare(&key, at, id.size()) })?;
        at = end;
    }
    Ok(Stream { root, records, end: at })
}

/// A storage found inside a string of bytes.
#[derive(Clone)]
pub(super) struct Embedded {
    dtype: DType,
    device: Value,
    span: Range<usize>,
}

/// Under plain `pickle.dump`, each storage is a whole legacy stream of its own.
pub(super) fn embedded_storage(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len == 1, "bytes")?;
    let data = interpreter.value(args[0])?;
    expect(matches!(interpreter.item(data), Item::Bytes(_) | Item::OldText(_)), "bytes")?;
    if !interpreter.embedded.contains_key(&data) {
        let mut arena = Arena::default();
        let found = match locate(interpreter, &mut arena, data) {
            Err(error) if !error.is_local() => return Err(error),
            outcome => outcome.ok(),
        };
        for parts in arena.named_globals() {
            interpreter.meter.hold(0)?;
            interpreter.graph.embedded_globals.try_reserve(1)?;
            interpreter.graph.embedded_globals.insert(parts.map(Vec::from));
        }
        interpreter.embedded.try_push((data, found))?;
    }
    let Some(Embedded { dtype, device, span }) = interpreter.embedded[&data].clone() else {
        return Err(corrupt!("the storage embedded in its pickle is damaged"));
    };
    let storage = interpreter.inline(span)?.tensor(dtype, interpreter.device(device));
    interpreter.made(storage)
}

fn locate(interpreter: &mut Interpreter, arena: &mut Arena, data: Value) -> Result<Embedded> {
    let outer = &mut interpreter.graph.arena;
    let (range, heap) = (outer.span(data), Span::whole(&outer.heap));
    let mut cursor = Cursor::new(&heap, range.start as u64..range.end as u64);
    let magic = pickle::load(arena, &mut interpreter.meter, &mut cursor)?;
    expect(is_magic(arena.get(magic)), "a legacy stream")?;
    let stream = read(arena, &mut interpreter.meter, &mut cursor)?;
    let id = storage_id(arena, stream.root)?.filter(|id| id.window.is_none());
    let id = id.ok_or_else(|| malformed("a storage"))?;
    let record = stream.records.iter().find(|record| record.name == id.key);
    let record = record.ok_or_else(|| malformed("a storage's bytes"))?;
    let start = record.content_start(&heap)? as usize;
    let device = outer.string(label(arena.get(id.device)).unwrap_or_default(), Node::OldText)?;
    Ok(Embedded { dtype: id.dtype, device, span: start..start + record.size as usize })
}
