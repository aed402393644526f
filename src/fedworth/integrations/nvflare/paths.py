"""A job is written on one machine, and its paths are read on the server."""

import platform
from pathlib import Path

from fedworth.errors import FedworthError
from fedworth.files import PathLike


def for_server(path: PathLike) -> tuple[str, str | None]:
    """The path to put in a job, and the only host where it is right, if it was relative."""
    if _is_anchored(str(path)):
        return str(path), None
    return str(Path(path).absolute()), platform.node()


def check_path(path: str) -> str:
    if not _is_anchored(path):
        raise FedworthError(f"{path} must be an absolute path: NVFlare deletes a job's own folder.")
    return path


def on_server(path: str, host: str | None) -> Path:
    if host not in (None, platform.node()):
        raise FedworthError(
            f"{path} was given as a relative path on {host}, and the server runs on {platform.node()}. "
            "Give an absolute path on the server, or one that starts with ~."
        )
    return Path(path).expanduser()


def _is_anchored(path: str) -> bool:
    return path.startswith(("~", "/")) or Path(path).is_absolute()
