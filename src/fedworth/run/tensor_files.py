"""safetensors files, each with a JSON header of our own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedworth import files
from fedworth.errors import refusing

# One metadata entry only: safetensors writes several in a random order, which would change the hash.
_HEADER = "fedworth"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: object = None) -> str:
    """Put a private file on the disk, and return its SHA-256."""
    separate, storages = {}, set()
    for key, tensor in tensors.items():
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = tensor.untyped_storage().data_ptr()
        separate[key] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    with refusing(f"Cannot write {path}", OSError, SafetensorError):
        save_file(separate, path, {_HEADER: json.dumps(header)})
        path.chmod(0o600)
        files.flush(path)
        return files.sha256(path)


class TensorFile(Mapping[str, Tensor]):
    """A memory-mapped file. Its pages are let go along with it and the tensors read from it."""

    def __init__(self, path: Path) -> None:
        with refusing(f"Cannot read {path}", OSError, SafetensorError, ValueError):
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
