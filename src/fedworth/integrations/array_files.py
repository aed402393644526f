"""Files of arrays. Nothing in them is ever run."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from fedworth.errors import FedworthError, refusing

_TORCH = (".pt", ".pth", ".ckpt", ".bin", ".tar")
SUFFIXES = (".safetensors", ".npz", *_TORCH)
# Where training scripts put the model, beside the optimiser and the epoch.
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays by name. Those of a list are named "0", "1" and so on."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise FedworthError(f"Cannot read {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    if not path.is_file():
        raise FedworthError(f"There is no file {path}.")
    # A damaged file can make these libraries raise nearly anything.
    with refusing(f"Cannot read {path}", Exception):
        if suffix == ".safetensors":
            return dict(load_file(path))
        if suffix != ".npz":
            return _read_torch(path)
        if not zipfile.is_zipfile(path):
            raise FedworthError(f"Cannot read {path}: it is damaged, or numpy.savez did not write it.")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)


def _read_torch(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        # torch's own message advises loading it unsafely.
        raise FedworthError(
            f"Cannot read {path}: it is damaged, or holds Python objects, and loading those could run code. "
            "Save tensors alone, as torch.save(model.state_dict(), path) does."
        ) from error
    if isinstance(saved, list | tuple):
        return {str(place): array for place, array in enumerate(saved)}
    if not isinstance(saved, Mapping):
        raise FedworthError(f"{path} holds a {type(saved).__name__}, not a dict of tensors.")
    nests = [name for name in _NESTS if isinstance(saved.get(name), Mapping)]
    if len(nests) > 1:
        raise FedworthError(
            f"{path} holds several models ({', '.join(nests)}). Save the one that counts alone."
        )
    return {str(key): array for key, array in (saved[nests[0]] if nests else saved).items()}
