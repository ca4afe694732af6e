//! The formats from before ZIP: the legacy stream, a plain pickle, and torch's TAR.

use std::ops::Range;

use foldhash::HashMap;

use crate::Result;
use crate::error::{corrupt, malformed, quote};
use crate::limits::{Parsing, cost};
use crate::memory::{Growing, copied};
use crate::pickle::{Cursor, Item, Value};
use crate::record::{Name, Record, Records};
use crate::source::Source;
use crate::table::Table;
use crate::tensor::{Device, Dims, Tensor};
use crate::torch::{self, Interpreter, Storage, layout};

/// How a further pickle, legacy stream or ZIP would start.
const FURTHER_SAVES: [&[u8]; 6] =
    [b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L1", b"PK"];

/// A legacy stream or a plain pickle.
pub(crate) fn parse_stream(
    source: &dyn Source,
    range: Range<u64>,
    parsing: &Parsing,
) -> Result<Table> {
    let mut words = Interpreter::new(Records::default(), parsing);
    let mut cursor = Cursor::new(source, range.clone());
    let mut root = words.load(&mut cursor)?;
    let mut format = "pickle";
    let mut after = cursor.position();
    if layout::is_magic(words.item(root)) {
        let stream = layout::read(&mut words.graph.arena, &mut words.meter, &mut cursor)?;
        format = "legacy";
        root = stream.root;
        after = stream.end;
        let mut storages = HashMap::default();
        for record in stream.records {
            let key = record.name.clone();
            let size = record.size;
            words.meter.hold(0)?; // which only checks that memory has not run out
            let index = words.graph.records.push(record)?;
            storages.try_push((key, Storage::whole(index, size, false)))?;
        }
        words.find_storage = Some(Box::new(move |key| {
            let missing = || corrupt!("its storage {} is missing from the file", quote(key));
            storages.get(key).copied().ok_or_else(missing)
        }));
    }
    words.resolve_new()?;
    let table = Table::new(format, words, root, Value::None, parsing)?;
    let continues =
        range.end - after >= 2 && FURTHER_SAVES.contains(&&source.read_vec(after, 2)?[..]);
    Ok(Table { continues, ..table })
}

/// torch's oldest format, given its three members. The pickle names the others' entries by key.
pub(super) fn read_tar(
    mut storages: Cursor,
    mut tensors: Cursor,
    mut pickle: Cursor,
    parsing: &Parsing,
) -> Result<Table> {
    let mut words = Interpreter::new(Records::default(), parsing);
    read_storages(&mut words, &mut storages)?;
    read_tensors(&mut words, &mut tensors)?;
    let root = words.load(&mut pickle)?;
    words.resolve_new()?;
    Table::new("tar", words, root, Value::None, parsing)
}

/// The items of a tuple that must have `N`.
fn fields<const N: usize>(words: &Interpreter, value: Value) -> Result<[Value; N]> {
    words.graph.arena.items(value).try_into().map_err(|_| malformed(&format!("{N} fields")))
}

/// Run a pickle that is only a number.
fn load_count(words: &mut Interpreter, cursor: &mut Cursor) -> Result<i64> {
    let count = words.load(cursor)?;
    words.integer(count)
}

fn key(words: &Interpreter, value: Value) -> Result<Name> {
    torch::storage_key(words.item(value))
}

/// The index of the storage that was kept under a key.
fn known_storage(words: &Interpreter, value: Value) -> Result<u32> {
    let key = key(words, value)?;
    let found = words.keyed.get(&key).filter(|&&index| words.graph.tensor(index).is_storage);
    found.copied().ok_or_else(|| corrupt!("the TAR has no storage {}", quote(&key)))
}

/// Add a tensor or a storage under the key by which later pickles refer to it.
fn keep(words: &mut Interpreter, name: Name, tensor: Tensor) -> Result<()> {
    words.meter.hold(cost::CALL + tensor.shape.len() as u64 * cost::AXIS)?;
    let index = words.add(tensor)?;
    words.keyed.try_push((name, index))
}

/// Read a count, then each storage's description, length and data, and last a list of views.
fn read_storages(words: &mut Interpreter, cursor: &mut Cursor) -> Result<()> {
    for _ in 0..load_count(words, cursor)? {
        let description = words.load(cursor)?;
        let [name, device, class] = fields(words, description)?;
        let dtype = torch::storage_dtype(&words.graph.arena, class)?;
        let name = key(words, name)?;
        let size = cursor.number(8)?.saturating_mul(dtype.width() as u64);
        let record = words.graph.records.push(Record::bare(&name, cursor.position(), size))?;
        cursor.skip(size)?;
        keep(words, name, Storage::whole(record, size, false).tensor(dtype, words.device(device)))?;
    }
    let views = words.load(cursor)?;
    let Item::List(views) = words.item(views) else {
        return Err(malformed("a list of storage views"));
    };
    for view in copied(views)? {
        let [name, root, offset, count] = fields(words, view)?;
        let root = words.graph.tensor(known_storage(words, root)?);
        let part = torch::window(root, words.integer(offset)?, words.integer(count)?)?;
        keep(words, key(words, name)?, part)?;
    }
    Ok(())
}

/// Read a count, then each tensor's description, number of axes, shape, strides and offset.
fn read_tensors(words: &mut Interpreter, cursor: &mut Cursor) -> Result<()> {
    for _ in 0..load_count(words, cursor)? {
        let description = words.load(cursor)?;
        let [name, storage, class] = fields(words, description)?;
        // Only four of these eight bytes are the number.
        let axes = cursor.number(8)? as u32 as usize;
        words.widen(axes)?;
        let mut numbers =
            |count| (0..count).map(|_| Ok(cursor.number(8)? as i64)).collect::<Result<Dims>>();
        let shape = numbers(axes)?;
        let strides = numbers(axes)?;
        let offset = numbers(1)?[0];
        let storage = if storage == Value::None {
            let dtype = torch::class_dtype(&torch::qualified(&words.graph.arena, class), "Tensor");
            let dtype = dtype.ok_or_else(|| malformed("a tensor class"))?;
            let empty = words.inline(0..0)?;
            words.add(empty.tensor(dtype, Device::Cpu))?
        } else {
            known_storage(words, storage)?
        };
        let tensor = torch::strided_v1(words.graph.tensor(storage), offset, shape, strides)?;
        keep(words, key(words, name)?, tensor)?;
    }
    Ok(())
}
