"""Whether a recorder is at work."""

import sys
from pathlib import Path
from weakref import WeakSet

from filelock import BaseFileLock

# Of this process's recorders whose framework never says that training is over.
OPEN_ENDED: WeakSet[BaseFileLock] = WeakSet()


def is_held(lock: Path) -> bool:
    """The system frees a lock when its process dies. This writes nothing, so a read-only run will do."""
    if any(own.is_locked and Path(own.lock_file).resolve() == lock.resolve() for own in OPEN_ENDED):
        return False
    try:
        with lock.open("rb") as file:
            try:
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError, PermissionError:
                return True
    except OSError:  # no such file, or a file system without locks
        return False
    return False
