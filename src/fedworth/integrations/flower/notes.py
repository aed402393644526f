"""What a later ServerApp must know to talk to a run's clients. It lies beside the run's own files."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord
from pydantic import BaseModel, ConfigDict

from fedworth.errors import refusing
from fedworth.files import write_atomically
from fedworth.run.states import State

_NOTES, _MASKS = "flower.json", "flower-masks.npz"


class Notes(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    legacy: bool = False  # the clients answer `flwr.server.strategy`
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    weighted_by_key: str = "num-examples"
    keys: dict[str, str] = {}  # from an array's name in a message to that in the run, in the order sent
    evaluate_config: dict[str, Any] = {}  # of the latest round
    holders: dict[str, str] = {}  # whose key a registered name stands for; nobody's if two came at once
    nodes: dict[str, tuple[str, str]] = {}  # by id: the name that a node asked for, and the one it got

    @classmethod
    def read(cls, run: Path) -> Self:
        with refusing(f"Cannot read {run / _NOTES}", OSError, ValueError):
            return cls.model_validate_json((run / _NOTES).read_bytes()) if (run / _NOTES).exists() else cls()

    def write(self, run: Path) -> None:
        text, path = self.model_dump_json(indent=1), run / _NOTES
        with refusing(f"Cannot write {path}", OSError):
            if not path.exists() or path.read_text("utf-8") != text:
                write_atomically(path, text)

    def arrays(self, model: Any) -> ArrayRecord:
        """A model under the run's keys, as the clients expect it."""
        keys = self.keys or {key: key for key in model}
        return ArrayRecord({sent: Array(np.asarray(model[key])) for sent, key in keys.items()})


def write_masks(run: Path, masks: State) -> None:
    if masks:
        with refusing(f"Cannot write {run / _MASKS}", OSError):
            np.savez(run / _MASKS, allow_pickle=False, **{key: mask.numpy() for key, mask in masks.items()})


def read_masks(run: Path) -> dict[str, Any]:
    if not (run / _MASKS).exists():
        return {}
    with refusing(f"Cannot read {run / _MASKS}", OSError, ValueError), np.load(run / _MASKS) as masks:
        return dict(masks)
