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
fn call_of(interpreter: &mut Interpreter, value: Value, function: &str) -> Result<Option<Args>> {
    let Some(call) = interpreter.unknown_call(value)? else { return Ok(None) };
    Ok((interpreter.qualified(interpreter.call(&call).function)? == function).then_some(call))
}

fn element(interpreter: &mut Interpreter, value: Value) -> Result<Element> {
    let Some(call) = call_of(interpreter, value, "numpy.dtype")? else { return Ok(Element::Other) };
    let (&[_, order, ..], 1..) =
        (interpreter.graph.arena.items(interpreter.call(&call).state()), call.len)
    else {
        return Err(malformed("a dtype"));
    };
    let big_endian = interpreter.label(order) == Some(b">");
    let dtype = match interpreter.label(call[0]) {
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
        None => match interpreter.qualified(call[0])?.rsplit_once('.') {
            Some(("ml_dtypes", name)) => DType::from_name(name)
                .ok_or_else(|| unsupported!("its dtype {} is unknown", quote(name)))?,
            _ => return Ok(Element::Other),
        },
    };
    Ok(Element::Number(Number { dtype, big_endian }))
}

/// An array stored in row-major order with this shape, then transposed by `axes`.
fn numbers(
    interpreter: &mut Interpreter,
    data: Value,
    number: Number,
    (stored, axes): (Dims, Dims),
) -> Result<Meaning> {
    let payload = match call_of(interpreter, data, "builtins.bytearray")? {
        Some(call) if call.len == 0 => interpreter.graph.arena.add(Node::Bytes(0..0))?,
        Some(call) => interpreter.value(call[0])?,
        None => interpreter.value(data)?,
    };
    let binary =
        matches!(interpreter.item(payload), Item::Bytes(_) | Item::ByteArray(_) | Item::OldText(_));
    expect(binary, "an array's bytes")?;
    check_shape(&stored, &stored)?;
    let mut sorted = axes.clone();
    sorted.sort_unstable();
    expect(sorted.into_iter().eq(0..stored.len() as i64), "an order of axes")?;
    let (Number { dtype, big_endian }, span) = (number, interpreter.graph.arena.span(payload));
    let size = elements(&stored).saturating_mul(dtype.width() as u64);
    expect(size == span.len() as u64, "as many bytes as elements")?;
    let permuted = |dims: &[i64]| axes.iter().map(|&axis| dims[axis as usize]).collect();
    let place = Place { dtype: dtype.unquantized(), big_endian, ..interpreter.inline(span)?.place };
    interpreter.made(Tensor::new(
        dtype,
        permuted(&stored),
        permuted(&row_major(&stored)),
        Ok(place),
    ))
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
fn objects(interpreter: &mut Interpreter, list: Value, shape: &[i64]) -> Result<Meaning> {
    let mut items = interpreter.copy_sequence(list)?;
    check_shape(shape, shape)?;
    expect(elements(shape) == items.len() as u64, "as many objects as elements")?;
    for &length in shape.iter().skip(1).rev().filter(|_| !shape.contains(&0)) {
        interpreter.meter.steps(items.len() as u64)?;
        interpreter.meter.hold(items.len() as u64 / length as u64 * cost::CONTAINER)?;
        let rows = items.chunks(length as usize);
        let mut lists = collected(rows.clone().map(|_| Value::None))?;
        for (list, row) in lists.iter_mut().zip(rows) {
            *list = interpreter.graph.arena.add(Node::List(copied(row)?))?;
            interpreter.meter.hold(0)?;
        }
        items = lists;
    }
    interpreter.built(Node::List(items))
}

fn from_state(interpreter: &mut Interpreter, args: &Args, state: Value) -> Result<Meaning> {
    let &[_, shape, dtype, fortran, data] = interpreter.graph.arena.items(state) else {
        return Ok(args.inert());
    };
    match element(interpreter, dtype)? {
        Element::Other => Ok(args.inert()),
        Element::Object => {
            interpreter.sizes(shape).and_then(|shape| objects(interpreter, data, &shape))
        }
        Element::Number(number) => {
            let shape = interpreter.sizes(shape)?;
            numbers(
                interpreter,
                data,
                number,
                ordered(shape, is_fortran(interpreter.item(fortran))?),
            )
        }
    }
}

pub(super) fn reconstruct(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    from_state(interpreter, args, interpreter.call(args).state())
}

/// A function, its arguments, and the state of the array that they make.
pub(super) fn with_state(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    from_state(interpreter, args, args[2])
}

/// A masked array stays an object, and gains the items `data` and `mask`.
pub(super) fn masked(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let state = interpreter.graph.arena.items(interpreter.call(args).state());
    let &[_, shape, dtype, fortran, data, mask, _] = state else { return Ok(args.inert()) };
    let Element::Number(number) = element(interpreter, dtype)? else { return Ok(args.inert()) };
    let layout = ordered(interpreter.sizes(shape)?, is_fortran(interpreter.item(fortran))?);
    let flags = Number { dtype: DType::Bool, big_endian: false };
    interpreter.meter.hold(2 * cost::CALL)?;
    let mut entries = Vec::new();
    for (name, bytes, number) in [("data", data, number), ("mask", mask, flags)] {
        let array = numbers(interpreter, bytes, number, layout.clone())?;
        entries.extend([
            interpreter.graph.arena.string(name.as_bytes(), Node::Text)?,
            interpreter.standing_for(array)?,
        ]);
    }
    let masked = interpreter.restated_with(
        args,
        interpreter.call(args).function,
        interpreter.call(args).args,
    )?;
    let changes = interpreter.call_mut(&masked).changes();
    (changes.entries, changes.keywords) = (entries, 0);
    Ok(masked.inert())
}

pub(super) fn from_buffer(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 4, "a buffer, a dtype, a shape and an order")?;
    let Element::Number(number) = element(interpreter, args[1])? else { return Ok(args.inert()) };
    let shape = interpreter.sizes(args[2])?;
    let layout = match interpreter.label(args[3]) {
        Some(b"K") if args.len > 4 => (shape, interpreter.sizes(args[4])?),
        Some(order @ (b"C" | b"F")) => ordered(shape, order == b"F"),
        _ => return Err(malformed("an order")),
    };
    numbers(interpreter, args[0], number, layout)
}
