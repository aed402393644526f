"""A file of a run, which must have its hash whenever it is read."""

from pathlib import Path

from fedworth import files
from fedworth.errors import FedworthError, refusing


class CheckedFile:
    def __init__(self, path: Path, sha256: str) -> None:
        self.path, self._sha256 = path, sha256
        self._stamp: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return str(self.path)

    def check(self) -> int:
        """Its size. It is hashed the first time, and again if the file system says that it was touched."""
        damaged = f"The run {self.path.parent} is damaged: {self.path.name}"
        with refusing(f"Cannot read {self.path}", OSError):
            if not self.path.is_file():
                raise FedworthError(f"{damaged} is missing.")
            facts = self.path.stat()
            stamp = facts.st_size, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns
            if stamp != self._stamp and files.sha256(self.path) != self._sha256:
                raise FedworthError(
                    f"{damaged} was truncated or altered, and no longer has the SHA-256 in the manifest. "
                    "Restore it from a copy."
                )
        self._stamp = stamp
        return facts.st_size
