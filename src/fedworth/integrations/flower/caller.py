"""What a strategy is never told: how many rounds there will be, and what runs around it.

Flower keeps these in its loop's own variables, so they are read from the stack.
"""

import ast
import inspect
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedworth.errors import FedworthError


@dataclass
class Loop:
    rounds: int | None = None
    timeout: float | None = None
    is_secure: bool = False
    owners: list[Any] = field(default_factory=list)  # the objects whose methods are running


def running_loop() -> Loop:
    loop = Loop()
    for frame in _callers():
        variables = frame.f_locals
        owner, context = variables.get("self"), variables.get("context")
        loop.owners.append(owner)
        if isinstance(owner, SecAggPlusWorkflow):
            loop.is_secure, loop.timeout = True, owner.timeout
        if loop.rounds is None and isinstance(context, LegacyContext):
            loop.rounds = context.config.num_rounds
        elif loop.rounds is None and isinstance(variables.get("num_rounds"), int):
            loop.rounds, timeout = variables["num_rounds"], variables.get("timeout")
            loop.timeout = timeout if isinstance(timeout, int | float) else None
    return loop


def check_client_state() -> None:
    """A server never sees its clients' `context.state`, but it is shipped with their source."""
    for path in _client_sources():
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        contexts = {"context", "ctx"} | {
            node.arg
            for node in nodes
            if isinstance(node, ast.arg) and node.annotation and "Context" in ast.unparse(node.annotation)
        }
        if not names & {"declare_name", "allow_solo"} and any(
            isinstance(node, ast.Attribute)
            and node.attr == "state"
            and ast.unparse(node.value).rpartition(".")[2] in contexts
            for node in nodes
        ):
            raise FedworthError(
                f"The clients in {path.name} use context.state, which would carry over from their solo runs "
                "into the federation's training. To keep it apart, give the ClientApp mods=[declare_name], "
                "from fedworth.integrations.flower."
            )


def _client_sources() -> list[Path]:
    """The ClientApp's module, if the caller is part of a Flower app."""
    for folder in Path(next(_callers()).f_code.co_filename).absolute().parents:
        with suppress(OSError, ValueError, KeyError):
            app = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]
            module = folder.joinpath(*app["components"]["clientapp"].partition(":")[0].split("."))
            return [path for path in (module.with_suffix(".py"), module / "__init__.py") if path.is_file()]
    return []


def _callers() -> Iterator[FrameType]:
    """The frames outside fedworth, from the nearest."""
    frame = inspect.currentframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("fedworth."):
            yield frame
        frame = frame.f_back
