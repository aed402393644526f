"""safetensors files, each with a JSON header of our own."""

import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedworth import files
from fedworth.errors import FedworthError, refusing

_HEADER = "fedworth"
DTYPES = {  # by their names in a file
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: object = None) -> str:
    """Put a private file on the disk, and return its SHA-256."""
    with refusing(f"Cannot write {path}", OSError), ThreadPoolExecutor(1) as pool:
        try:
            _save(path, _unshared(tensors), json.dumps(header))
            path.chmod(0o600)
            digest = pool.submit(files.sha256, path)  # while the disk works
            files.flush(path)
        except OSError:
            path.unlink(missing_ok=True)  # the training may need the space
            raise
        return digest.result()


def _save(path: Path, tensors: dict[str, Tensor], header: str) -> None:
    try:
        save_file(tensors, path, {_HEADER: header})
    except SafetensorError as error:
        # A full disk is told by its number, which the library gives only in words.
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(*[int(number[1])] if number else [], str(error)) from error


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes neither strided tensors nor two over the same memory, such as tied weights."""
    own, seen = {}, set()
    for key, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise FedworthError(f"Cannot store {key!r}: its type {tensor.dtype} is not supported.")
        memory = tensor.untyped_storage().data_ptr()
        own[key] = (
            tensor.clone(memory_format=torch.contiguous_format) if memory in seen else tensor.contiguous()
        )
        seen.add(memory)
    return own


class TensorFile(Mapping[str, Tensor]):
    """A memory-mapped file. Its pages are let go along with it and the tensors read from it."""

    def __init__(self, path: Path) -> None:
        with refusing(f"Cannot read {path}", OSError, SafetensorError, ValueError, RecursionError):
            self._file = safe_open(path, "pt")
            self.header: Any = json.loads((self._file.metadata() or {}).get(_HEADER, "null"))
        self._keys = dict.fromkeys(self._file.keys())

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        tensor: Tensor = self._file.get_tensor(key)
        return tensor

    def __iter__(self) -> Any:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
