"""safetensors files, each with a JSON header of our own."""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedworth import files
from fedworth.errors import FedworthError, refusing

_HEADER = "fedworth"
_MOST_HEADER_BYTES = 10**8  # safetensors reads no more
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: object = None) -> str:
    """Put a private file on the disk, and return its SHA-256.

    A file from the safetensors library could only be hashed afterwards. Here that happens while
    the disk works, and the bytes, so also the fingerprint, depend on no library's version.
    """
    parts = _parts(path, tensors, header)
    with refusing(f"Cannot write {path}", OSError), ThreadPoolExecutor(1) as pool:
        digest = pool.submit(_sha256, parts)
        try:
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(parts)
            files.flush(path)
        except OSError:
            path.unlink(missing_ok=True)  # the training may need the space
            raise
        return digest.result()


def _parts(path: Path, tensors: Mapping[str, Tensor], header: object) -> list[Any]:
    """The file's bytes, without a copy of any tensor that is contiguous."""
    index: dict[str, object] = {"__metadata__": {_HEADER: json.dumps(header)}}
    arrays, end = [], 0
    # The widest numbers go first, which keeps all of them aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        if tensor.dtype not in _DTYPES:
            raise FedworthError(f"Cannot store {key!r}: its type {tensor.dtype} is not supported.")
        array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        arrays.append(array.astype(array.dtype.newbyteorder("<"), order="C", copy=False).reshape(-1))
        start, end = end, end + array.nbytes
        index[key] = {"dtype": _DTYPES[tensor.dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise FedworthError(f"Cannot write {path}: the names of its {len(tensors):,} tensors exceed 100 MB.")
    return [len(text).to_bytes(8, "little") + text, *arrays]


def _sha256(parts: list[Any]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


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
