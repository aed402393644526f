"""A study's finished parts, kept so that it can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedworth.errors import FedworthError, refusing
from fedworth.files import write_atomically

_SETTINGS = "settings.json"


class Checkpoint:
    """The output folder of `reproduce`. It holds the results of one choice of data, size and seed."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self._parts = folder, folder / "parts"
        with refusing(f"Cannot use the folder {folder}", OSError, ValueError):
            if (self._parts / _SETTINGS).exists():
                if json.loads((self._parts / _SETTINGS).read_bytes()) != settings:
                    raise FedworthError(
                        f"{folder} holds results for other data, settings or methods. Choose another folder."
                    )
            elif folder.exists() and any(entry != self._parts for entry in folder.iterdir()):
                raise FedworthError(f"{folder} is not empty. Choose a new or empty folder.")
            self._parts.mkdir(parents=True, exist_ok=True)
            write_atomically(self._parts / _SETTINGS, json.dumps(settings))

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """What `work` returns, as JSON. It is called only if no earlier run has finished it."""
        path = self._parts / f"{name}.json"
        if not path.exists():
            text = json.dumps(work())
            with refusing(f"Cannot write {path}", OSError):
                write_atomically(path, text)
        with refusing(f"{path} is damaged, and can be deleted", OSError, ValueError):
            return json.loads(path.read_bytes())
