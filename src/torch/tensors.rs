//! torch's functions that rebuild tensors, a handler for each.

use super::interpreter::Args;
use super::storages::{META, listed, listed_argument, real};
use super::vocabulary::Callee;
use super::{Interpreter, Meaning, Sparse, Storage};
use crate::dtype::Kind;
use crate::error::{expect, malformed, quote, unsupported};
use crate::memory::Growing;
use crate::pickle::{Item, Node, Value};
use crate::record::Name;
use crate::tensor::{
    Device, Dims, Encoding, Problem, Tensor, View, check_shape, elements, row_major,
};
use crate::{DType, Result};

const ROW_PARTS: &[&str] = &["crow_indices", "col_indices", "values"];
const COLUMN_PARTS: &[&str] = &["ccol_indices", "row_indices", "values"];
const SPARSE_LAYOUTS: [(&str, &[&str]); 5] = [
    ("sparse_coo", &["indices", "values"]),
    ("sparse_csr", ROW_PARTS),
    ("sparse_bsr", ROW_PARTS),
    ("sparse_csc", COLUMN_PARTS),
    ("sparse_bsc", COLUMN_PARTS),
];

/// A view of a storage. A fault in the storage or the bounds becomes its problem.
#[inline(always)]
fn strided(
    storage: &Tensor,
    dtype: Option<DType>,
    offset: i64,
    shape: Dims,
    strides: Dims,
) -> Result<Tensor> {
    check_shape(&shape, &strides)?;
    // Only a storage with a problem can lack a dtype.
    let element = dtype.unwrap_or(DType::UInt8);
    let place = match Storage::of(storage)
        .map(|s| s.place.checked(s.size, element, offset, &shape, &strides))
    {
        Ok(Ok(place)) => Ok(place),
        Ok(Err(error)) => Err(Problem::of(error)?),
        Err(problem) => Err(problem),
    };
    Ok(Tensor { dtype, device: storage.device, ..Tensor::new(element, shape, strides, place) })
}

/// Before torch had scalars, no axes meant no elements.
pub(crate) fn strided_v1(
    storage: &Tensor,
    offset: i64,
    mut shape: Dims,
    mut strides: Dims,
) -> Result<Tensor> {
    if shape.is_empty() && strides.is_empty() && storage.shape[..] == [0] {
        shape.push(0);
        strides.push(1);
    }
    strided(storage, storage.dtype, offset, shape, strides)
}

/// The storage, offset, sizes and strides that most rebuilding functions start with.
#[inline(always)]
fn base(
    interpreter: &mut Interpreter,
    args: &Args,
    count: usize,
) -> Result<(u32, i64, Dims, Dims)> {
    expect(args.len >= count, "more arguments")?;
    let storage = interpreter.tensor(args[0])?;
    let tensor = interpreter.graph.tensor(storage);
    expect(tensor.is_storage || tensor.place.is_err(), "a storage")?;
    Ok((
        storage,
        interpreter.integer(args[1])?,
        interpreter.sizes(args[2])?,
        interpreter.sizes(args[3])?,
    ))
}

#[inline(always)]
fn with_metadata(
    interpreter: &mut Interpreter,
    mut tensor: Tensor,
    metadata: Value,
) -> Result<Meaning> {
    if metadata != Value::None {
        for (name, _) in
            interpreter.fields(metadata)?.iter().filter(|(_, set)| **set != Value::False)
        {
            match name.as_deref() {
                Some(b"conj") => tensor.conjugate = true,
                Some(b"neg") => tensor.negative = true,
                _ => return Err(unsupported!("it has metadata that may change its values")),
            }
        }
    }
    interpreter.made(tensor)
}

pub(super) fn rebuild_v1(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let (storage, offset, shape, strides) = base(interpreter, args, 4)?;
    interpreter.made(strided_v1(interpreter.graph.tensor(storage), offset, shape, strides)?)
}

pub(super) fn rebuild_v2(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let (storage, offset, shape, strides) = base(interpreter, args, 4)?;
    let storage = interpreter.graph.tensor(storage);
    let tensor = strided(storage, storage.dtype, offset, shape, strides)?;
    with_metadata(interpreter, tensor, args[6])
}

pub(super) fn rebuild_v3(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let (storage, offset, shape, strides) = base(interpreter, args, 7)?;
    let dtype = interpreter.dtype(args[6])?;
    let tensor = strided(interpreter.graph.tensor(storage), Some(dtype), offset, shape, strides)?;
    with_metadata(interpreter, tensor, args[7])
}

/// A parameter is the tensor, of whatever kind, that it wraps.
pub(super) fn wrapped(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    match interpreter.resolve(args[0])? {
        inner @ (Meaning::Tensor(_) | Meaning::Sparse(_) | Meaning::Value(Value::Call(_))) => {
            Ok(inner)
        }
        Meaning::Value(_) => Err(malformed("a tensor")),
    }
}

/// Note a tensor's attributes, which may hold further tensors.
fn attributed(interpreter: &mut Interpreter, tensor: Meaning, state: Value) -> Result<Meaning> {
    let wanted = match tensor {
        // A jagged tensor's attributes are its own values and offsets again.
        Meaning::Tensor(index) => !interpreter.graph.tensor(index).is_ragged(),
        other => matches!(other, Meaning::Sparse(_)),
    };
    if wanted && state != Value::None {
        interpreter.graph.attributes.try_push((tensor, state))?;
    }
    Ok(tensor)
}

pub(super) fn with_state(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    wrapped(interpreter, args).and_then(|tensor| attributed(interpreter, tensor, args[3]))
}

pub(super) fn variable(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let state = Args::new(args.call, interpreter.graph.arena.items(interpreter.call(args).state()));
    wrapped(interpreter, if state.len == 5 { &state } else { args })
}

/// `function(*arguments)` as a subclass. A wrapper subclass has its values in its state.
pub(super) fn from_type(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let (Item::Tuple(arguments), 4) = (interpreter.item(args[2]), args.len) else {
        return Err(malformed("a function, a class, arguments and state"));
    };
    let inner = Args::new(args.call, arguments);
    match interpreter.value(args[0]).map(|function| interpreter.look_up(function))? {
        Callee::WrapperSubclass => {
            let wrapper = interpreter.restated(args, args[1], &[])?;
            let state = Some(args[3]).filter(|&state| state != Value::None);
            interpreter.call_mut(&wrapper).set_state(state);
            Ok(wrapper.inert())
        }
        Callee::FromType => Err(malformed("a plain tensor")),
        word => word
            .make_tensor(interpreter, &inner)
            .and_then(|made| attributed(interpreter, made, args[3])),
    }
}

pub(super) fn wrapper(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 1, "a class")?;
    Ok(interpreter.restated(args, args[0], &[])?.inert())
}

/// A tensor or array saved from a device with no storages, to be cast to its dtype.
pub(super) fn on_device(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 3, "data, a dtype and a device")?;
    let (data, dtype) = (interpreter.tensor(args[0])?, interpreter.dtype(args[1])?);
    interpreter.made(Tensor {
        dtype: Some(dtype),
        device: interpreter.device(args[2]),
        ..interpreter.unencoded(data)?
    })
}

pub(super) fn meta(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 3, "a dtype, sizes and strides")?;
    let (dtype, shape, strides) =
        (interpreter.dtype(args[0])?, interpreter.sizes(args[1])?, interpreter.sizes(args[2])?);
    check_shape(&shape, &strides)?;
    interpreter.made(Tensor {
        device: Device::Meta,
        ..Tensor::new(dtype, shape, strides, Err(Box::new(META)))
    })
}

pub(super) fn uninitialized(interpreter: &mut Interpreter, _: &Args) -> Result<Meaning> {
    let problem = Problem::Valueless("it is uninitialized: its lazy module was saved before use");
    interpreter.made(Tensor::broken(Box::new(problem)))
}

/// A typed tensor class, which torch 0.x called and then gave a storage, or gave a list.
pub(super) fn old_tensor(
    interpreter: &mut Interpreter,
    args: &Args,
    dtype: DType,
) -> Result<Meaning> {
    let state = interpreter.call(args).state();
    if state != Value::None {
        let state = interpreter.copy_sequence(state)?;
        if state.first() != Some(&Value::None) {
            return rebuild_v1(interpreter, &Args::new(args.call, &state));
        }
    }
    let View { place, shape, strides } = listed_argument(interpreter, args, dtype)?;
    interpreter.made(Tensor::new(dtype, shape, strides, Ok(place)))
}

pub(super) fn quantized(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let (storage, offset, shape, strides) = base(interpreter, args, 5)?;
    let storage = interpreter.graph.tensor(storage);
    let Some(dtype) = storage.dtype.filter(|_| storage.place.is_ok()) else {
        return interpreter.made(strided(storage, storage.dtype, offset, shape, strides)?);
    };
    expect(dtype.kind() == Kind::Quantized, "a quantized storage")?;
    let mut tensor = if dtype.packing() == 1 {
        strided(storage, Some(dtype), offset, shape, strides)?
    } else {
        check_shape(&shape, &strides)?;
        let scattered = shape
            .iter()
            .zip(&strides)
            .zip(row_major(&shape))
            .any(|((&n, &got), want)| n > 1 && got != want);
        if offset != 0 || (scattered && !shape.contains(&0)) {
            let name = dtype.name();
            return Err(unsupported!("it is a view of a {name} tensor, which torch misreads"));
        }
        let bytes = Dims::from_elem(elements(&shape).div_ceil(dtype.packing()) as i64, 1);
        Tensor { shape, strides, ..strided(storage, Some(dtype), 0, bytes, Dims::from_elem(1, 1))? }
    };
    tensor.encoding = Some(Box::new(quantization(interpreter, args, &tensor.shape)?));
    interpreter.made(tensor)
}

fn quantization(interpreter: &mut Interpreter, args: &Args, shape: &[i64]) -> Result<Encoding> {
    let fields = Args::new(args.call, interpreter.sequence(args[4])?);
    expect(fields.len >= 3, "quantization parameters")?;
    match &*interpreter.qualified(fields[0])? {
        "torch.per_tensor_affine" => Ok(Encoding::PerTensor {
            scale: real(interpreter.item(fields[1]))?,
            zero_point: interpreter.integer(fields[2])?,
        }),
        "torch.per_channel_affine" | "torch.per_channel_affine_float_qparams" => {
            let axis = interpreter.integer(fields[3])?;
            let count = usize::try_from(axis).ok().and_then(|axis| shape.get(axis));
            let count =
                *count.filter(|_| fields.len == 4).ok_or_else(|| malformed("a channel axis"))?;
            let scales = channels(interpreter, fields[1], DType::Float64, count)?;
            let zero_points = channels(interpreter, fields[2], DType::Int64, count)?;
            Ok(Encoding::PerChannel { scales, zero_points, axis })
        }
        scheme => Err(unsupported!("its quantization scheme {} is unknown", quote(scheme))),
    }
}

fn channels(
    interpreter: &mut Interpreter,
    value: Value,
    listed_as: DType,
    count: i64,
) -> Result<View> {
    let given = interpreter.value(value)?;
    let is_list = matches!(interpreter.item(given), Item::List(_));
    let view = if is_list {
        listed(interpreter, given, listed_as)?
    } else {
        interpreter.plain_view(value)?
    };
    let real = matches!(view.place.dtype.kind(), Kind::Float | Kind::Integer);
    expect(real && view.shape[..] == [count], "a number for each channel").map(|()| view)
}

fn layout_name(interpreter: &mut Interpreter, value: Value) -> Result<String> {
    let call = interpreter.unknown_call(value)?.filter(|call| call.len == 1);
    let name =
        match call.and_then(|call| interpreter.label(call[0])).filter(|name| !name.is_empty()) {
            Some(name) => String::from_utf8_lossy(name).into_owned(),
            None => interpreter.qualified(value)?,
        };
    Ok(name.strip_prefix("torch.").unwrap_or(&name).into())
}

pub(super) fn sparse(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 2, "a layout and data")?;
    // TorchScript passes a layout's number, the size, requires_grad, and then the parts.
    let (name, scripted) = match interpreter.item(args[0]) {
        Item::Int(1) => ("sparse_coo".into(), true),
        Item::Int(2) => ("sparse_csr".into(), true),
        _ => (layout_name(interpreter, args[0])?, false),
    };
    let known = SPARSE_LAYOUTS.into_iter().find(|(layout, _)| *layout == name);
    let (layout, names) =
        known.ok_or_else(|| unsupported!("its sparse layout {} is unknown", quote(name)))?;
    let (data, first) = if scripted {
        (*args, 3)
    } else {
        (Args::new(args.call, interpreter.sequence(args[1])?), 0)
    };
    let count = first + names.len();
    expect(data.len >= count + usize::from(!scripted), "indices, values and a size")?;
    let parts =
        names.iter().zip(first..).map(|(&name, at)| Ok((name, interpreter.tensor(data[at])?)));
    let parts = parts.collect::<Result<_>>()?;
    let shape = interpreter.sizes(if scripted { args[1] } else { data[count] })?;
    expect(shape.iter().all(|&length| length >= 0), "sizes")?;
    interpreter.graph.sparse.try_push(Sparse { layout, shape, parts })?;
    Ok(Meaning::Sparse(interpreter.graph.sparse.len() as u32 - 1))
}

fn indices(interpreter: &mut Interpreter, value: Value, axes: usize) -> Result<View> {
    let view = interpreter.plain_view(value)?;
    let integers = matches!(view.place.dtype, DType::Int64 | DType::Int32);
    expect(integers && view.shape.len() == axes, "a tensor of indices").map(|()| view)
}

fn ragged(interpreter: &mut Interpreter, values: Value, encoding: Encoding) -> Result<Meaning> {
    let mut tensor = interpreter.tensor(values).and_then(|index| interpreter.unencoded(index))?;
    tensor.encoding = tensor.place.is_ok().then(|| Box::new(encoding));
    interpreter.made(tensor)
}

pub(super) fn nested(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len == 4, "a buffer, sizes, strides and offsets")?;
    let offsets = indices(interpreter, args[3], 1)?;
    // With no components, torch saves placeholders for the sizes.
    if offsets.shape[0] == 0 {
        return interpreter.built(Node::List(Vec::new()));
    }
    let (sizes, strides) = (indices(interpreter, args[1], 2)?, indices(interpreter, args[2], 2)?);
    ragged(interpreter, args[0], Encoding::Nested { sizes, strides, offsets })
}

pub(super) fn jagged(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len == 1, "a dict")?;
    let fields = interpreter.fields(args[0])?;
    let field = |name: &[u8]| fields.get(&Some(Name::from_slice(name))).copied();
    let offsets = indices(interpreter, field(b"offsets").unwrap_or_default(), 1)?;
    let lengths = field(b"lengths").filter(|&value| value != Value::None);
    let lengths = lengths.map(|value| indices(interpreter, value, 1)).transpose()?;
    let axis = interpreter.integer(field(b"_ragged_idx").unwrap_or(Value::Small(1)))?;
    expect(axis >= 1, "a ragged axis")?;
    ragged(
        interpreter,
        field(b"values").unwrap_or_default(),
        Encoding::Jagged { offsets, lengths, axis: axis - 1 },
    )
}
