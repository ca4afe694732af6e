//! Storages: persistent ids, storage classes, and numbers given as lists.

use super::interpreter::{Args, integer, sequence};
use super::vocabulary::Callee;
use super::{Interpreter, Meaning, label, qualified};
use crate::error::{corrupt, expect, malformed, quote, unsupported};
use crate::memory::{append, collected};
use crate::pickle::{Arena, Item, Node, Value};
use crate::record::Name;
use crate::tensor::{Device, Dims, MAX_AXES, Place, Problem, Tensor, View, elements, row_major};
use crate::{DType, Error, Result};

pub(super) const META: Problem = Problem::Valueless("it is a meta tensor, saved without values");

/// A run of bytes in a record.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub place: Place,
    pub size: u64,
}

impl Storage {
    pub fn whole(record: u32, size: u64, big_endian: bool) -> Self {
        Self { place: Place { record, dtype: DType::UInt8, big_endian, offset: 0 }, size }
    }

    /// The bytes of a tensor that is a storage, or its problem.
    #[inline]
    pub(super) fn of(tensor: &Tensor) -> Result<Self, Box<Problem>> {
        let place = tensor.place.clone()?;
        Ok(Self { place, size: tensor.shape[0] as u64 * place.dtype.width() as u64 })
    }

    /// A storage is also a tensor with one axis.
    #[inline]
    pub fn tensor(self, dtype: DType, device: Device) -> Tensor {
        let place = Place { dtype: dtype.unquantized(), ..self.place };
        flat(dtype, (self.size / dtype.width() as u64) as i64, device, Ok(place))
    }
}

#[inline]
fn flat(dtype: DType, count: i64, device: Device, place: Result<Place, Box<Problem>>) -> Tensor {
    let (shape, strides) = (Dims::from_elem(count, 1), Dims::from_elem(1, 1));
    Tensor { device, is_storage: true, ..Tensor::new(dtype, shape, strides, place) }
}

/// A storage that is part of another.
pub(crate) fn window(storage: &Tensor, offset: i64, count: i64) -> Result<Tensor> {
    expect(count >= 0, "a storage's length")?;
    let Storage { place, size } = Storage::of(storage).map_err(|problem| problem.error())?;
    let place = place.checked(size, place.dtype, offset, &[count], &[1])?;
    Ok(Tensor { shape: Dims::from_elem(count, 1), place: Ok(place), ..storage.clone() })
}

/// The dtype of a class such as `torch.FloatStorage` or `torch.cuda.HalfTensor`.
pub(crate) fn class_dtype(name: &str, suffix: &str) -> Option<DType> {
    let ("torch" | "torch.cuda" | "torch.storage", class) = name.rsplit_once('.')? else {
        return None;
    };
    DType::from_class(&class.strip_suffix(suffix)?.to_ascii_lowercase())
}

pub(crate) fn storage_dtype(arena: &Arena, class: Value) -> Result<DType> {
    expect(matches!(class, Value::Global(_)), "a storage class")?;
    let name = qualified(arena, class);
    class_dtype(&name, "Storage")
        .ok_or_else(|| unsupported!("its storage class {} is unknown", quote(name)))
}

#[inline]
pub(crate) fn storage_key(item: Item) -> Result<Name> {
    match item {
        Item::Int(number) => Ok(Name::from_slice(number.to_string().as_bytes())),
        _ => label(item).map(Name::from_slice).ok_or_else(|| malformed("a storage key")),
    }
}

/// The persistent id of a storage.
pub(super) struct StorageId {
    pub dtype: DType,
    pub key: Name,
    pub device: Value,
    pub elements: i64,
    /// The offset and length of the part of it that is meant.
    pub window: Option<(i64, i64)>,
}

impl StorageId {
    /// `known` is the class's dtype, if the caller has it at hand.
    #[inline]
    pub fn parse(arena: &Arena, id: Value, known: Option<DType>) -> Result<Option<Self>> {
        let fields = arena.items(id);
        if fields.first().and_then(|&tag| label(arena.get(tag))) != Some(b"storage") {
            return Ok(None);
        }
        let [_, class, key, device, count, ref rest @ ..] = *fields else {
            return Err(malformed("five fields in a storage's id"));
        };
        let dtype = known.map_or_else(|| storage_dtype(arena, class), Ok)?;
        let (key, elements) = (storage_key(arena.get(key))?, integer(arena.get(count))?);
        expect(elements >= 0, "a storage's length")?;
        let window = match rest.first().map(|&view| arena.get(view)) {
            None | Some(Item::None) => None,
            Some(Item::Tuple(&[_, offset, count])) => {
                Some((integer(arena.get(offset))?, integer(arena.get(count))?))
            }
            Some(_) => return Err(malformed("a storage view")),
        };
        Ok(Some(Self { dtype, key, device, elements, window }))
    }

    pub fn size(&self) -> u64 {
        (self.elements as u64).saturating_mul(self.dtype.width() as u64)
    }
}

pub(super) fn persistent(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let id = args[0];
    let class = interpreter.graph.arena.items(id).get(1).copied().unwrap_or_default();
    let known = if let Callee::StorageClass(dtype) = interpreter.look_up(class) {
        Some(dtype)
    } else {
        None
    };
    if let Some(found) = StorageId::parse(&interpreter.graph.arena, id, known)? {
        return interpreter.made(referenced(interpreter, &found)?);
    }
    match interpreter.item(id) {
        Item::Tuple(&[tag, class, _, _]) if interpreter.label(tag) == Some(b"module") => {
            interpreter.resolve(class)
        }
        Item::Tuple(&[tag, _, function, tuple])
            if interpreter.label(tag) == Some(b"reduce_package")
                && matches!(interpreter.item(tuple), Item::Tuple(_)) =>
        {
            Ok(interpreter.restated_with(args, function, tuple)?.inert())
        }
        Item::Tuple(&[class @ Value::Global(_), _, _]) => Ok(Meaning::Value(class)),
        Item::Tuple(_) => Ok(args.inert()),
        _ if interpreter.keyed.is_empty() => Ok(args.inert()),
        key => {
            let key = storage_key(key)?;
            let missing = || corrupt!("the TAR has no tensor or storage {}", quote(&key));
            interpreter.keyed.get(&key).map(|&index| Meaning::Tensor(index)).ok_or_else(missing)
        }
    }
}

#[inline]
fn referenced(interpreter: &Interpreter, id: &StorageId) -> Result<Tensor> {
    let Some(find) = &interpreter.find_storage else {
        return Err(Error::NotACheckpoint(
            "it is a pickle whose storages are kept elsewhere, such as a checkpoint's data.pkl; \
             load the whole checkpoint, or the folder that it was unzipped to"
                .into(),
        ));
    };
    let device = interpreter.device(id.device);
    let lost = |problem| Ok(flat(id.dtype, id.elements, device, Err(problem)));
    // TorchScript writes an empty record for a meta tensor.
    if matches!(device, Device::Meta) {
        return lost(Box::new(META));
    }
    let found = find(&id.key).and_then(|storage| {
        let (size, declared) = (storage.size, id.size());
        if size == declared {
            return Ok(storage.tensor(id.dtype, device));
        }
        let entry = interpreter.graph.records[storage.place.record].entry();
        Err(corrupt!("its storage, {entry}, has {size} bytes, but the pickle says {declared}"))
    });
    match (found, id.window) {
        (Ok(storage), None) => Ok(storage),
        (Ok(storage), Some((offset, count))) => window(&storage, offset, count),
        (Err(error), _) => lost(Problem::of(error)?),
    }
}

/// Numbers given as nested lists, as the earliest torch pickled them.
pub(super) fn listed(interpreter: &mut Interpreter, value: Value, dtype: DType) -> Result<View> {
    let arena = &interpreter.graph.arena;
    let row = |value: &Value| sequence(arena.get(*value)).ok();
    let (mut shape, mut level) = (Dims::new(), vec![value]);
    while let Some(length) = level.first().and_then(row).map(<[_]>::len) {
        expect(shape.len() < MAX_AXES, "fewer axes")?;
        expect(
            level.iter().all(|value| row(value).is_some_and(|row| row.len() == length)),
            "rows",
        )?;
        shape.push(length as i64);
        interpreter.meter.steps((level.len() as u64).saturating_mul(length as u64))?;
        level = collected(level.iter().filter_map(row).flatten().copied())?;
    }
    expect(!shape.is_empty(), "a list")?;
    let bytes = encode_numbers(level.iter().map(|&value| arena.get(value)), dtype)?;
    interpreter.widen(shape.len())?;
    let stored = interpreter.graph.arena.string(&bytes, Node::Bytes)?;
    let place = Place { dtype, ..interpreter.inline(interpreter.graph.arena.span(stored))?.place };
    Ok(View { place, strides: row_major(&shape), shape })
}

fn encode_numbers<'a>(numbers: impl Iterator<Item = Item<'a>>, dtype: DType) -> Result<Vec<u8>> {
    let (low, high) = match dtype {
        DType::Float64 | DType::Float32 | DType::Int64 => (i64::MIN, i64::MAX),
        DType::Int32 => (i32::MIN.into(), i32::MAX.into()),
        DType::Int16 => (i16::MIN.into(), i16::MAX.into()),
        DType::Int8 => (i8::MIN.into(), i8::MAX.into()),
        DType::UInt8 => (0, u8::MAX.into()),
        _ => return Err(unsupported!("it gives {} values as a list", dtype.name())),
    };
    let mut bytes = Vec::new();
    for item in numbers {
        let (bits, fits) = match dtype {
            DType::Float64 => (real(item)?.to_bits(), true),
            DType::Float32 => {
                let (wide, narrow) = real(item).map(|real| (real, real as f32))?;
                (narrow.to_bits().into(), narrow.is_finite() == wide.is_finite())
            }
            _ => integer(item).map(|number| (number as u64, (low..=high).contains(&number)))?,
        };
        if !fits {
            return Err(corrupt!("its values do not fit {}", dtype.name()));
        }
        append(&mut bytes, &bits.to_le_bytes()[..dtype.width()])?;
    }
    Ok(bytes)
}

pub(super) fn real(item: Item) -> Result<f64> {
    if let Item::Float(real) = item { Ok(real) } else { integer(item).map(|n| n as f64) }
}

/// The one list, if any, that an old tensor or storage class was called with.
pub(super) fn listed_argument(
    interpreter: &mut Interpreter,
    args: &Args,
    dtype: DType,
) -> Result<View> {
    expect(args.len <= 1, "a list")?;
    let list = if args.len == 1 { args[0] } else { interpreter.graph.arena.tuple(&[])? };
    listed(interpreter, list, dtype)
}

pub(super) fn old_storage(
    interpreter: &mut Interpreter,
    args: &Args,
    dtype: DType,
) -> Result<Meaning> {
    let view = listed_argument(interpreter, args, dtype)?;
    interpreter.made(flat(dtype, elements(&view.shape) as i64, Device::Cpu, Ok(view.place)))
}
