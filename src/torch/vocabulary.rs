//! The table of known globals, and the handlers for Python's own values.

use super::interpreter::Args;
use super::{Interpreter, Meaning, arrays, class_dtype, layout, storages, tensors};
use crate::error::{expect, malformed};
use crate::memory::{Growing, append, collected, copied};
use crate::pickle::{Item, Node, Value, code_points};
use crate::tensor::{Problem, Tensor};
use crate::{DType, Error, Result};

/// dill fetches built-in types by a call. These are the ones whose own calls have a meaning.
const DILL_TYPES: [&[u8]; 7] =
    [b"set", b"frozenset", b"bytes", b"bytearray", b"complex", b"dict", b"list"];

type Handler = fn(&mut Interpreter, &Args) -> Result<Meaning>;

/// What a global is known to be.
#[derive(Clone, Copy)]
pub(super) enum Callee {
    Unknown,
    /// A call that only says which class an object has.
    Constructor(Handler),
    /// With arguments of another form, it stays the inert call that it is.
    Plain(Handler),
    /// With arguments of another form, it is a tensor with a problem. So are the rest.
    Rebuild(Handler),
    FromType,
    WrapperSubclass,
    StorageClass(DType),
    TensorClass(DType),
}

impl Callee {
    pub fn of(name: &str) -> Self {
        use Callee::{Constructor, Plain, Rebuild};
        match name {
            "torch._utils._rebuild_tensor" => Rebuild(tensors::rebuild_v1),
            "torch._utils._rebuild_tensor_v2" => Rebuild(tensors::rebuild_v2),
            "torch._utils._rebuild_tensor_v3" => Rebuild(tensors::rebuild_v3),
            "torch._utils._rebuild_parameter" => Rebuild(tensors::wrapped),
            "torch._utils._rebuild_parameter_with_state" => Rebuild(tensors::with_state),
            "torch._utils._rebuild_qtensor" => Rebuild(tensors::quantized),
            "torch._utils._rebuild_sparse_tensor" => Rebuild(tensors::sparse),
            "torch._utils._rebuild_sparse_csr_tensor" => Rebuild(tensors::sparse),
            "torch._utils._rebuild_nested_tensor" => Rebuild(tensors::nested),
            "torch._utils._rebuild_meta_tensor_no_storage" => Rebuild(tensors::meta),
            "torch._utils._rebuild_wrapper_subclass" => Self::WrapperSubclass,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor" => Rebuild(tensors::on_device),
            "torch._utils._rebuild_device_tensor_from_numpy" => Rebuild(tensors::on_device),
            "torch._utils._rebuild_xla_tensor" => Rebuild(tensors::on_device),
            "torch._tensor._rebuild_from_type" => Self::FromType,
            "torch._tensor._rebuild_from_type_v2" => Self::FromType,
            "torch.nested._internal.nested_tensor._rebuild_njt" => Rebuild(tensors::jagged),
            "torch.storage._load_from_bytes" => Rebuild(layout::embedded_storage),
            "torch.autograd.variable.Variable" => Rebuild(tensors::variable),
            "torch.nn.parameter.Parameter" => Rebuild(tensors::variable),
            "torch.nn.parameter.UninitializedParameter" => Rebuild(tensors::uninitialized),
            "torch.nn.parameter.UninitializedBuffer" => Rebuild(tensors::uninitialized),
            "numpy._core.multiarray._reconstruct" => Rebuild(arrays::reconstruct),
            "numpy._core.numeric._frombuffer" => Rebuild(arrays::from_buffer),
            "dill._dill._create_array" | "dill.dill._create_array" => Rebuild(arrays::with_state),
            "numpy.ma.core._mareconstruct" => Rebuild(arrays::masked),
            "jax._src.array._reconstruct_array" => Rebuild(arrays::with_state),
            "jax._src.device_array.reconstruct_device_array" => Rebuild(arrays::with_state),
            "torch_npu.utils.storage._rebuild_npu_tensor" => Rebuild(tensors::rebuild_v1),
            "fastai.torch_core._rebuild_from_type" => Self::FromType,
            "fastai.torch_core._fa_rebuild_tensor" => {
                Rebuild(|interpreter, args| tensors::rebuild_v2(interpreter, &args.rest()))
            }
            "fastai.torch_core._fa_rebuild_qtensor" => {
                Rebuild(|interpreter, args| tensors::quantized(interpreter, &args.rest()))
            }

            "copyreg._reconstructor" => Constructor(reconstructor),
            "copyreg.__newobj__" => Constructor(new_object),

            "builtins.dict" | "collections.OrderedDict" | "collections.Counter" => Plain(mapping),
            "collections.defaultdict" => {
                Plain(|interpreter, args| with_entries(interpreter, args, Vec::new()))
            }
            "builtins.list" | "collections.deque" => {
                Plain(|interpreter, args| members(interpreter, args, Node::List))
            }
            "builtins.set" => Plain(|interpreter, args| members(interpreter, args, Node::Set)),
            "builtins.frozenset" => {
                Plain(|interpreter, args| members(interpreter, args, Node::FrozenSet))
            }
            "builtins.bytes" => Plain(empty_bytes),
            "_codecs.encode" => Plain(encode),
            "dill._dill._load_type" | "dill.dill._load_type" => Plain(load_type),
            "torch.Size"
            | "torch.jit._pickle.build_intlist"
            | "torch.jit._pickle.build_doublelist"
            | "torch.jit._pickle.build_boollist"
            | "torch.jit._pickle.build_tensorlist"
            | "torch.jit._pickle.restore_type_tag" => Plain(first_argument),

            _ => (class_dtype(name, "Storage").map(Self::StorageClass))
                .or_else(|| class_dtype(name, "Tensor").map(Self::TensorClass))
                .unwrap_or(Self::Unknown),
        }
    }

    /// Evaluate a call of it, if it makes a tensor. Any other call stays inert.
    #[inline]
    pub fn make_tensor(self, interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
        match self {
            Self::Rebuild(handler) => handler(interpreter, args),
            Self::FromType => tensors::from_type(interpreter, args),
            Self::WrapperSubclass => tensors::wrapper(interpreter, args),
            Self::StorageClass(dtype) => storages::old_storage(interpreter, args, dtype),
            Self::TensorClass(dtype) => tensors::old_tensor(interpreter, args, dtype),
            Self::Unknown | Self::Constructor(_) | Self::Plain(_) => Ok(args.inert()),
        }
    }
}

/// Give one call its meaning.
pub(super) fn interpret(interpreter: &mut Interpreter, call: u32) -> Result<Meaning> {
    let mut args = interpreter.args(call);
    let outcome = if interpreter.call(&args).function == Value::None {
        storages::persistent(interpreter, &args)
    } else {
        let mut function = callee(interpreter, &args)?;
        if let Callee::Constructor(handler) = function {
            if let Meaning::Value(Value::Call(restated)) = as_value(interpreter, &args, handler)? {
                args = interpreter.args(restated);
            }
            function = callee(interpreter, &args)?;
        }
        if let Callee::Plain(handler) = function {
            return as_value(interpreter, &args, handler);
        }
        function.make_tensor(interpreter, &args)
    };
    outcome.or_else(|error| interpreter.made(Tensor::broken(Problem::of(error)?)))
}

#[inline]
fn callee(interpreter: &mut Interpreter, args: &Args) -> Result<Callee> {
    interpreter.value(interpreter.call(args).function).map(|function| interpreter.look_up(function))
}

fn as_value(interpreter: &mut Interpreter, args: &Args, handler: Handler) -> Result<Meaning> {
    match handler(interpreter, args) {
        Err(Error::Corrupt(_)) => Ok(args.inert()),
        outcome => outcome,
    }
}

fn with_entries(
    interpreter: &mut Interpreter,
    args: &Args,
    mut entries: Vec<Value>,
) -> Result<Meaning> {
    append(&mut entries, interpreter.call(args).entries())?;
    interpreter.built(Node::Dict(entries))
}

fn mapping(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    let given = if args.len > 0 { interpreter.copy_entries(args[0])? } else { Some(Vec::new()) };
    if let Some(entries) = given {
        return with_entries(interpreter, args, entries);
    }
    let mut entries = Vec::new();
    for pair in interpreter.copy_sequence(args[0])? {
        let pair = interpreter.sequence(pair)?;
        expect(pair.len() == 2, "a pair")?;
        append(&mut entries, pair)?;
    }
    with_entries(interpreter, args, entries)
}

fn members(
    interpreter: &mut Interpreter,
    args: &Args,
    kind: fn(Vec<Value>) -> Node,
) -> Result<Meaning> {
    let mut items = if args.len > 0 { interpreter.copy_sequence(args[0])? } else { Vec::new() };
    append(&mut items, interpreter.call(args).items())?;
    interpreter.built(kind(items))
}

fn first_argument(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len >= 1, "an argument")?;
    interpreter.resolve(args[0])
}

fn empty_bytes(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    if args.len > 0 { Ok(args.inert()) } else { interpreter.built(Node::Bytes(0..0)) }
}

fn encode(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len == 2 && matches!(interpreter.item(args[0]), Item::Text(_)), "text")?;
    expect(matches!(interpreter.label(args[1]), Some(b"latin1" | b"latin-1")), "Latin-1")?;
    if !interpreter.encoded.contains_key(&args[0]) {
        let arena = &mut interpreter.graph.arena;
        let (count, fits) = code_points(arena.bytes(args[0]))
            .fold((0, true), |(count, fits), code| (count + 1, fits && code < 256));
        // They are decoded apart, and then copied to the heap.
        interpreter.meter.hold(2 * count)?;
        let bytes = collected(code_points(arena.bytes(args[0])).map(|code| code as u8))?;
        let encoded = fits.then(|| arena.string(&bytes, Node::Bytes)).transpose()?;
        interpreter.encoded.try_push((args[0], encoded))?;
    }
    interpreter.encoded[&args[0]].map(Meaning::Value).ok_or_else(|| malformed("Latin-1"))
}

fn load_type(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(
        interpreter.label(args[0]).is_some_and(|name| DILL_TYPES.contains(&name)),
        "a known type",
    )?;
    let module = interpreter.graph.arena.string(b"builtins", Node::OldText)?;
    interpreter.graph.arena.global(module, args[0]).map(Meaning::Value)
}

fn check_class(interpreter: &mut Interpreter, class: Value) -> Result<()> {
    expect(
        matches!(interpreter.resolve(class)?, Meaning::Value(Value::Global(_) | Value::Call(_))),
        "a class",
    )
}

fn new_object(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    check_class(interpreter, args[0])?;
    interpreter.meter.steps(args.len as u64 - 1)?;
    let rest = copied(&interpreter.graph.arena.items(interpreter.call(args).args)[1..])?;
    Ok(interpreter.restated(args, args[0], &rest)?.inert())
}

/// Protocols 0 and 1 pass an object's built-in part after its class and its base.
fn reconstructor(interpreter: &mut Interpreter, args: &Args) -> Result<Meaning> {
    expect(args.len == 3, "a class, a base and a value")?;
    let part = interpreter.value(args[2])?;
    check_class(interpreter, args[0])?;
    let args = &interpreter.restated(args, args[0], &[])?;
    match interpreter.item(part) {
        Item::None => {}
        Item::Tuple(_) => interpreter.call_mut(args).args = part,
        Item::Dict(_) => {
            let mut entries = interpreter.copy_entries(part)?.unwrap_or_default();
            append(&mut entries, interpreter.call(args).entries())?;
            interpreter.call_mut(args).changes().entries = entries;
        }
        Item::List(_) => {
            let mut items = interpreter.copy_sequence(part)?;
            append(&mut items, interpreter.call(args).items())?;
            interpreter.call_mut(args).changes().items = items;
        }
        _ => interpreter.call_mut(args).args = interpreter.graph.arena.tuple(&[part])?,
    }
    Ok(args.inert())
}
