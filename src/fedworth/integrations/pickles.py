"""Pickled checkpoints, read without running anything that they name.

Each class or function that a file names is replaced by a stand-in that only keeps its arguments.
So metadata of any kind is passed over, and NumPy's arrays are rebuilt here from their bytes.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from fedworth.errors import FedworthError


class Unread:
    """Stands for an object that only its own code could rebuild."""

    kind: ClassVar[str] = "object"
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        # PyTorch fills only plain containers with items.
        if "dict" in cls.kind.rpartition(".")[2].lower() and not cls.kind.endswith("DictConfig"):
            return OrderedDict()
        if cls.kind == "collections.deque":
            return []
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_torch(path: Path) -> Any:
    """What `torch.save` wrote, under `weights_only`."""
    if not zipfile.is_zipfile(path):
        raise FedworthError(
            f"Cannot read {path}: it is damaged, or has the format of PyTorch before 1.6, which cannot be "
            "read safely. If you trust it, load it with weights_only=False and save it again."
        )
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        return _with_arrays(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


def load_pickle(file: IO[bytes]) -> Any:
    """What `pickle.dump` wrote. It may hold NumPy's arrays, but not PyTorch's."""
    return _with_arrays(_Unpickler(file).load())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(f"{module}.{name}")


def _stand_in(name: str) -> type[Unread]:
    return type("Unread", (Unread,), {"kind": name})


def _with_arrays(saved: Any) -> Any:
    if isinstance(saved, Mapping):
        return {key: _with_arrays(part) for key, part in saved.items()}
    if isinstance(saved, list | tuple):
        return list(map(_with_arrays, saved))
    if not isinstance(saved, Unread) or not saved.kind.startswith("numpy."):
        return saved
    shape: Any
    order: Any
    match saved.kind.rpartition(".")[2], saved.arguments, saved.state:
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case "_frombuffer", (data, dtype, shape, order), _:
            pass
        case "_reconstruct", _, (_, shape, dtype, is_fortran, data):
            order = "F" if is_fortran else "C"
        case _:
            return saved
    dtype = (
        dtype
        if isinstance(dtype, np.dtype)
        else np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
    )
    if dtype.kind == "O":  # how numpy.save keeps a dict, or a list of arrays of several shapes
        return _with_arrays(data if shape else data[0])
    if dtype.kind not in "biuf":
        return saved
    if isinstance(data, Unread):  # bytes, as protocol 2 writes them
        data = data.arguments[0].encode("latin-1") if data.arguments else b""
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()
