"""The globals that `allow="common"` accepts: what NumPy and the usual trainers save.

A pickle can call any global that it names, with any arguments, and give the result any state. So a
name belongs here only if its `__new__`, `__init__` and `__setstate__` do nothing with those but
build data. Each is exact, since a pattern would also accept all that a module imports.
"""

#: What stands for this list in `allow`.
COMMON = "common"


def _names(modules: str, names: str) -> set[str]:
    """Return each of the names in each of the modules."""
    return {f"{module}.{name}" for module in modules.split() for name in names.split()}


_PYTHON = (
    _names("builtins __builtin__", "bool bytes complex dict float frozenset int list object")
    | _names("builtins __builtin__", "Ellipsis range slice str tuple")
    | _names("__builtin__", "long unicode xrange")
    | _names("argparse", "Namespace")
    | _names("collections", "defaultdict deque")
    # It calls only the `__new__` and `__init__` of classes that the pickle names anyway.
    | _names("copyreg copy_reg", "_reconstructor")
    | _names("datetime", "date datetime time timedelta timezone")
    | _names("pathlib pathlib._local", "Path PosixPath PurePosixPath PureWindowsPath WindowsPath")
    | _names("types", "SimpleNamespace")
)
_NUMPY = (
    _names("numpy", "dtype ndarray")
    | _names("numpy.core.multiarray numpy._core.multiarray", "_reconstruct scalar")
    | _names("numpy.core.numeric numpy._core.numeric", "_frombuffer")
)
# torch itself accepts these once `torch.distributed.tensor` has been imported.
_DTENSORS = (
    _names("torch.distributed.device_mesh", "DeviceMesh")
    | _names("torch.distributed.tensor torch.distributed.tensor._api", "DTensor")
    | _names("torch.distributed.tensor._dtensor_spec", "DTensorSpec ShardOrderEntry TensorMeta")
    | _names("torch.distributed.tensor.placement_types", "Partial Replicate Shard _StridedShard")
)
_TORCH = (
    _names("torch.torch_version", "TorchVersion")
    | _names("torch.distributed.checkpoint.filesystem", "_StorageInfo _StoragePrefix")
    | _names(
        "torch.distributed.checkpoint.metadata",
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
        "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    )
    | _names(
        "torch.distributed.checkpoint.planner",
        "BytesIOWriteData SavePlan TensorWriteData WriteItem WriteItemType",
    )
)
_TRAINERS = (
    _names("accelerate.utils.dataclasses", "DistributedType")
    | _names("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler LossScaler")
    | _names("deepspeed.runtime.fp16.loss_scaler", "LossScaleConfig LossScaleProfile")
    | _names("deepspeed.runtime.zero.config", "ZeroStageEnum")
    | _names("deepspeed.utils.tensor_fragment", "fragment_address")
    | _names("lightning.fabric.utilities.data lightning_fabric.utilities.data", "AttributeDict")
    | _names("lightning.pytorch.utilities.parsing", "AttributeDict")
    | _names("pytorch_lightning.utilities.parsing", "AttributeDict")
    | _names("transformers.debug_utils", "DebugOption")
    | _names("transformers.trainer_pt_utils", "AcceleratorConfig")
    | _names("transformers.trainer_utils", "FSDPOption HubStrategy IntervalStrategy")
    | _names("transformers.trainer_utils", "SaveStrategy SchedulerType")
    | _names("transformers.training_args", "OptimizerNames")
)

#: Classes whose `__init__` reads files, sets environment variables or joins a process group, as its
#: arguments say. Unpickling an instance runs only `__new__`, which is harmless. So these are
#: accepted only from pickles that use them for nothing but that.
NEVER_CALLED = frozenset(
    _names("accelerate.parallelism_config", "ParallelismConfig")
    | _names("accelerate.state", "PartialState")
    | _names("accelerate.utils.dataclasses", "DeepSpeedPlugin")
    | _names("accelerate.utils.deepspeed", "HfDeepSpeedConfig")
    | _names("transformers.integrations.deepspeed", "HfDeepSpeedConfig HfTrainerDeepSpeedConfig")
    | _names("transformers.training_args", "TrainingArguments")
    | _names("transformers.training_args_seq2seq", "Seq2SeqTrainingArguments")
)

COMMON_GLOBALS = frozenset(_PYTHON | _NUMPY | _DTENSORS | _TORCH | _TRAINERS | NEVER_CALLED)
