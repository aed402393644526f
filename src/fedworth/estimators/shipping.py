"""Getting a game to a worker: the user's code and tensors, and the run's files."""

import io
import os
import pickle
import site
import sys
import sysconfig
import tempfile
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

from fedworth.errors import refusing

_OPEN_FILES = Path("/proc/self/fd")


def pack(thing: object) -> bytes:
    """A pickle that holds the code of the user's own modules, which a worker could not import."""
    from ray import cloudpickle

    with suppress(Exception), ExitStack() as stack:
        for module in _own_modules():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return _pickled(thing)
    # Such a module may hold a lock or a connection. Then the workers must have it themselves.
    with refusing("Cannot send the game to the cluster", Exception):
        return _pickled(thing)


def _pickled(thing: object) -> bytes:
    """An annotation may name what only a type checker imports. cloudpickle alone would fail on that."""
    from ray import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, ForwardRef):  # it holds all the globals of its module
                return ForwardRef, (part.__forward_arg__,)
            try:
                return super().reducer_override(part)
            except NameError:
                return super().reducer_override(_with_annotations_as_text(part))

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(thing)
    return file.getvalue()


def _with_annotations_as_text(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(twin, f"__{name}__", getattr(function, f"__{name}__"))
    twin.__annotations__ = get_annotations(function, format=Format.STRING)
    return twin


def unpack(packed: bytes, device: str) -> Any:
    """Tensors that were on one of the sender's GPUs arrive on `device`."""

    def load_storage(saved: bytes) -> Any:
        def place(storage: Any, location: str) -> Any:
            return storage if "cpu" in (location, device) else storage.cuda()

        return import_module("torch").load(io.BytesIO(saved), place, weights_only=False)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
            return load_storage if is_storage else super().find_class(module, name)

    return Unpickler(io.BytesIO(packed)).load()


def _own_modules() -> Iterator[ModuleType]:
    """The top-level ones that are not installed, not even in editable form."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("__main__", "fedworth") or not isinstance(module, ModuleType):
            continue
        facts = vars(module)
        source = facts.get("__file__") or next(iter(facts.get("__path__", ())), "")
        is_python = source.endswith(".py") or (source and not facts.get("__file__"))
        if is_python and module.__name__ == name and not any(map(Path(source).is_relative_to, libraries)):
            try:
                distribution(name)
            except PackageNotFoundError:
                yield module


@contextmanager
def node_copy(name: str, files: Mapping[str, Callable[[IO[bytes]], object]]) -> Iterator[Path]:
    """A private folder of `files`, each of which writes itself. A node's workers share one copy by `name`.

    Updates can reveal training data, and Ray ends its workers by force. So on Linux the files have no
    name on the disk, and go when the last process that holds them does. The folder holds only links.
    """
    with ExitStack() as stack:
        if sys.platform != "linux" or not files or not _OPEN_FILES.is_dir():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedworth-")))
            for file_name, write in files.items():
                with (folder / file_name).open("wb") as file:
                    write(file)
        else:
            import fcntl
            import resource

            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            held = stack.enter_context(ExitStack())  # closed last, so that no link outlives its file
            node = Path(tempfile.gettempdir(), f"fedworth-{name}")
            folder = stack.enter_context(_folder_in(node))
            with ExitStack() as locked:
                locked.callback(os.close, lock := os.open(node, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX)
                peers = list(node.iterdir())
                for file_name, write in files.items():
                    opened = held.enter_context(_shared([peer / file_name for peer in peers], write))
                    (folder / file_name).symlink_to(f"/proc/{os.getpid()}/fd/{opened.fileno()}")
        yield folder


@contextmanager
def _folder_in(node: Path) -> Iterator[Path]:
    """The last worker to leave removes `node`, perhaps just as another comes."""
    own = None
    while own is None:
        with suppress(FileExistsError):
            node.mkdir(mode=0o700)
        with suppress(FileNotFoundError):
            own = tempfile.TemporaryDirectory(dir=node)
    try:
        yield Path(own.name)
    finally:
        own.cleanup()
        with suppress(OSError):
            node.rmdir()


def _shared(links: list[Path], write: Callable[[IO[bytes]], object]) -> IO[bytes]:
    """The file that a living worker holds, or else a new one."""
    for link in links:
        with suppress(OSError):
            if link.is_file():
                return link.open("rb")
    file = tempfile.TemporaryFile()  # noqa: SIM115
    write(file)
    file.flush()
    return file
