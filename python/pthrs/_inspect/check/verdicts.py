"""What a global is: allowed, dangerous or unknown.

Only the allowed list decides what passes. The lists here tell the worst of the rest apart, and
keep a wildcard from accepting them. No such list can be complete.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from ..._base.weights_only import is_allowed
from .common import COMMON, COMMON_GLOBALS, NEVER_CALLED

Verdict: TypeAlias = Literal["allowed", "dangerous", "unknown"]

#: Stands for a global whose name the pickle works out while it is loaded.
COMPUTED = "<computed>"

_PROCESSES = """
    os posix nt subprocess _posixsubprocess _winapi commands popen2 pty pipes multiprocessing
    concurrent asyncio threading _thread signal atexit sys gc ctypes _ctypes cffi platform
    webbrowser antigravity mailcap _osx_support _aix_support pip ensurepip
    venv distutils setuptools numpy.distutils numpy.f2py numpy.ctypeslib torch.utils.collect_env
    torch.utils.cpp_extension torch.utils.bottleneck torch.distributed.run torch.distributed.elastic
"""
_CODE = """
    code codeop runpy imp importlib _frozen_importlib _frozen_importlib_external _imp zipimport
    pkgutil site pydoc inspect bdb pdb profile cProfile timeit trace doctest unittest test idlelib
    lib2to3 _pyrepl py_compile compileall logging.config typing.get_type_hints typing.ForwardRef
    types.CodeType types.FunctionType types.LambdaType operator.attrgetter operator.methodcaller
    operator.call operator.getitem operator.itemgetter functools.reduce numpy.testing
    sympy.sympify pandas.eval torch._dynamo torch._inductor torch.fx.graph_module torch.ops
    torch.fx.experimental.symbolic_shapes torch.jit.unsupported_tensor_ops torch.classes
    torch.utils._config_module torch._utils._import_dotted_name
"""
_LOADERS = """
    pickle _pickle cPickle marshal shelve dill cloudpickle joblib.load joblib.numpy_pickle.load
    joblib.externals yaml.load yaml.unsafe_load pandas.read_pickle pandas.io numpy.load torch.load
    torch.serialization torch.storage._load_from_bytes torch.jit.load torch.jit._serialization
    torch.package torch.hub torch.export.load torch.utils.model_zoo
    torch.utils.data.datapipes.utils.decoder
"""
_FILES = """
    shutil tempfile fileinput linecache glob mmap zipfile tarfile dbm sqlite3 io.open io.FileIO
    io.open_code _pyio codecs.open gzip.open gzip.GzipFile bz2.open bz2.BZ2File lzma.open
    lzma.LZMAFile logging.FileHandler logging.handlers numpy.save numpy.savez numpy.savetxt
    numpy.loadtxt numpy.fromfile numpy.memmap numpy.lib.npyio numpy.lib._npyio_impl torch.save
    torch.from_file
"""
_NETWORK = """
    socket _socket socketserver ssl http httplib urllib urllib2 urllib3 ftplib imaplib poplib
    smtplib telnetlib xmlrpc requests httpx aiohttp paramiko fsspec huggingface_hub
"""
_BUILTINS = """
    eval exec execfile compile apply open file input breakpoint help getattr setattr delattr
    globals locals vars
"""
# A module, or a name within one, with all that is under it.
_DANGEROUS = frozenset(
    (_PROCESSES + _CODE + _LOADERS + _FILES + _NETWORK).split()
    + [f"builtins.{name}" for name in _BUILTINS.split()]
)
_MOST_STEPS_LISTED = max(name.count(".") + 1 for name in _DANGEROUS)
# Any module may have imported these, and a name may go through it: `some.module.os.system`.
_REACHABLE = frozenset(
    """os posix nt sys subprocess builtins importlib pickle shutil socket ctypes runpy
    system popen Popen eval exec import_module""".split()  # noqa: SIM905
)
_RENAMED_MODULES = {"__builtin__": "builtins", "_operator": "operator", "_io": "io"}
# Pickles name a script's own classes and TorchScript's under these.
_HARMLESS_DUNDERS = ("__main__", "__mp_main__", "__torch__", "__newobj__", "__newobj_ex__")


def is_listed_as_dangerous(name: str) -> bool:
    """Return whether a global is, or lies under, one of the known dangerous names."""
    package, *rest = name.split(".", _MOST_STEPS_LISTED)
    steps = [_RENAMED_MODULES.get(package, package), *rest]
    return any(".".join(steps[:count]) in _DANGEROUS for count in range(1, len(steps) + 1))


def acts_on_import(name: str) -> bool:
    """Return whether a global's module is one that does its work as soon as it is imported."""
    return name.startswith(("antigravity.", "idlelib.", "test.autotest.")) or ".__main__." in name


def verdict(name: str) -> Verdict:
    """Return the verdict on a `module.name`, spelt as in the file."""
    if is_allowed(name):
        return "allowed"
    if name == COMPUTED or is_listed_as_dangerous(name):
        return "dangerous"
    package, *steps = name.split(".")
    if any(step in _REACHABLE or _is_special_attribute(step) for step in steps):
        return "dangerous"
    # Of these modules, only the classes that hold a value are harmless.
    if package in ("pathlib", "uuid") and not name.endswith(("Path", "UUID")):
        return "dangerous"
    return "unknown"


def _is_special_attribute(step: str) -> bool:
    """Return whether a step, such as `__globals__`, can lead to other objects."""
    return step.startswith("__") and step.endswith("__") and step not in _HARMLESS_DUNDERS


def accepts(name: str, allow: Sequence[str], *, may_be_called: bool = True) -> bool:
    """Return whether a global passes. A dangerous one must be given in full, not by a pattern.

    Unless it `may_be_called`, it is known to be only the class of unpickled instances.
    """
    kind = verdict(name)
    if kind == "allowed":
        return True
    if kind == "dangerous":
        return name in allow and name != COMPUTED
    if COMMON in allow and name in COMMON_GLOBALS and not (may_be_called and name in NEVER_CALLED):
        return True
    return name in allow or any(fnmatchcase(name, pattern) for pattern in allow)
