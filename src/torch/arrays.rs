//! NumPy's arrays. Numeric ones are tensors, those of objects are lists, and the rest stay inert.

use super::interpreter::Args;
use super::{Interpreter, Meaning};
use crate::error::{expect, malformed, quote, unsupported};
use crate::limits::cost;
use crate::memory::{collected, copied};
use crate::pickle::{Item, Node, Value};
use crate::tensor::{Dims, Place, Tensor, check_shape, elements, row_major};
use crate::{DType, Result};

#[derive(Clone, Copy)]
struct Number {
    dtype: DType,
    big_endian: bool,
}

enum Element {
    Number(Number),
    Object,
    Other,
}

/// The call of this function that a value stands for, if it does.
fn call_of(words: &mut Interpreter, value: Value, function: &str) -> Result<Option<Args>> {
    let Some(call) = words.unknown_call(value)? else { return Ok(None) };
    Ok((words.qualified(words.call(&call).function)? == function).then_some(call))
}

fn element(words: &mut Interpreter, value: Value) -> Result<Element> {
    let Some(call) = call_of(words, value, "numpy.dtype")? else { return Ok(Element::Other) };
    let (&[_, order, ..], 1..) = (words.graph.arena.items(words.call(&call).state()), call.len)
    else {
        return Err(malformed("a dtype"));
    };
    let big_endian = words.label(order) == Some(b">");
    let dtype = match words.label(call[0]) {
        Some(b"b1") => DType::Bool,
        Some(b"i1") => DType::Int8,
        Some(b"i2") => DType::Int16,
        Some(b"i4") => DType::Int32,
        Some(b"i8") => DType::Int64,
        Some(b"u1") => DType::UInt8,
        Some(b"u2") => DType::UInt16,
        Some(b"u4") => DType::UInt32,
        Some(b"u8") => DType::UInt64,
        Some(b"f2") => DType::Float16,
        Some(b"f4") => DType::Float32,
        Some(b"f8") => DType::Float64,
        Some(b"c8") => DType::Complex64,
        Some(b"c16") => DType::Complex128,
        Some(b"O4" | b"O8") => return Ok(Element::Object),
        Some(code @ [b'f' | b'c', ..]) => {
            return Err(unsupported!("its NumPy dtype {} differs between machines", quote(code)));
        }
        Some(_) => return Ok(Element::Other),
        None => match words.qualified(call[0])?.rsplit_once('.') {
            Some(("ml_dtypes", name)) => DType::from_name(name)
                .ok_or_else(|| unsupported!("its dtype {} is unknown", quote(name)))?,
            _ => return Ok(Element::Other),
        },
    };
    Ok(Element::Number(Number { dtype, big_endian }))
}

/// An array stored in row-major order with this shape, then transposed by `axes`.
fn numbers(
    words: &mut Interpreter,
    data: Value,
    number: Number,
    (stored, axes): (Dims, Dims),
) -> Result<Meaning> {
    let payload = match call_of(words, data, "builtins.bytearray")? {
        Some(call) if call.len == 0 => words.graph.arena.add(Node::Bytes(0..0))?,
        Some(call) => words.value(call[0])?,
        None => words.value(data)?,
    };
    let binary =
        matches!(words.item(payload), Item::Bytes(_) | Item::ByteArray(_) | Item::OldText(_));
    expect(binary, "an array's bytes")?;
    check_shape(&stored, &stored)?;
    let mut sorted = axes.clone();
    sorted.sort_unstable();
    expect(sorted.into_iter().eq(0..stored.len() as i64), "an order of axes")?;
    let (Number { dtype, big_endian }, span) = (number, words.graph.arena.span(payload));
    let size = elements(&stored).saturating_mul(dtype.width() as u64);
    expect(size == span.len() as u64, "as many bytes as elements")?;
    let permuted = |dims: &[i64]| axes.iter().map(|&axis| dims[axis as usize]).collect();
    let place = Place { dtype: dtype.unquantized(), big_endian, ..words.inline(span)?.place };
    words.made(Tensor::new(dtype, permuted(&stored), permuted(&row_major(&stored)), Ok(place)))
}

fn is_fortran(flag: Item) -> Result<bool> {
    match flag {
        Item::Bool(false) | Item::Int(0) => Ok(false),
        Item::Bool(_) | Item::Int(_) | Item::Big(_) => Ok(true),
        _ => Err(malformed("an order")),
    }
}

fn ordered(mut shape: Dims, fortran: bool) -> (Dims, Dims) {
    let mut axes: Dims = (0..shape.len() as i64).collect();
    if fortran {
        shape.reverse();
        axes.reverse();
    }
    (shape, axes)
}

/// Objects are listed in row-major order, whatever order the array had in memory.
fn objects(words: &mut Interpreter, list: Value, shape: &[i64]) -> Result<Meaning> {
    let mut items = words.copy_sequence(list)?;
    check_shape(shape, shape)?;
    expect(elements(shape) == items.len() as u64, "as many objects as elements")?;
    for &length in shape.iter().skip(1).rev().filter(|_| !shape.contains(&0)) {
        words.meter.steps(items.len() as u64)?;
        words.meter.hold(items.len() as u64 / length as u64 * cost::CONTAINER)?;
        let rows = items.chunks(length as usize);
        let mut lists = collected(rows.clone().map(|_| Value::None))?;
        for (list, row) in lists.iter_mut().zip(rows) {
            *list = words.graph.arena.add(Node::List(copied(row)?))?;
            words.meter.hold(0)?;
        }
        items = lists;
    }
    words.built(Node::List(items))
}

fn from_state(words: &mut Interpreter, args: &Args, state: Value) -> Result<Meaning> {
    let &[_, shape, dtype, fortran, data] = words.graph.arena.items(state) else {
        return Ok(args.inert());
    };
    match element(words, dtype)? {
        Element::Other => Ok(args.inert()),
        Element::Object => words.sizes(shape).and_then(|shape| objects(words, data, &shape)),
        Element::Number(number) => {
            let shape = words.sizes(shape)?;
            numbers(words, data, number, ordered(shape, is_fortran(words.item(fortran))?))
        }
    }
}

pub(super) fn reconstruct(words: &mut Interpreter, args: &Args) -> Result<Meaning> {
    from_state(words, args, words.call(args).state())
}

/// A function, its arguments, and the state of the array that they make.
pub(super) fn with_state(words: &mut Interpreter, args: &Args) -> Result<Meaning> {
    from_state(words, args, args[2])
}

/// A masked array stays an object, and gains the items `data` and `mask`.
pub(super) fn masked(words: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let state = words.graph.arena.items(words.call(args).state());
    let &[_, shape, dtype, fortran, data, mask, _] = state else { return Ok(args.inert()) };
    let Element::Number(number) = element(words, dtype)? else { return Ok(args.inert()) };
    let layout = ordered(words.sizes(shape)?, is_fortran(words.item(fortran))?);
    let flags = Number { dtype: DType::Bool, big_endian: false };
    words.meter.hold(2 * cost::CALL)?;
    let mut entries = Vec::new();
    for (name, bytes, number) in [("data", data, number), ("mask", mask, flags)] {
        let array = numbers(words, bytes, number, layout.clone())?;
        entries.extend([
            words.graph.arena.string(name.as_bytes(), Node::Text)?,
            words.standing_for(array)?,
        ]);
    }
    let masked = words.restated_with(args, words.call(args).function, words.call(args).args)?;
    let changes = words.call_mut(&masked).changes();
    (changes.entries, changes.keywords) = (entries, 0);
    Ok(masked.inert())
}

pub(super) fn from_buffer(words: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 4, "a buffer, a dtype, a shape and an order")?;
    let Element::Number(number) = element(words, args[1])? else { return Ok(args.inert()) };
    let shape = words.sizes(args[2])?;
    let layout = match words.label(args[3]) {
        Some(b"K") if args.len > 4 => (shape, words.sizes(args[4])?),
        Some(order @ (b"C" | b"F")) => ordered(shape, order == b"F"),
        _ => return Err(malformed("an order")),
    };
    numbers(words, args[0], number, layout)
}
