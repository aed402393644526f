"""Scoring coalitions on a Ray cluster."""

import math
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any
from urllib.parse import urlsplit

import numpy as np

from fedworth.errors import FedworthError, refusing
from fedworth.estimators.game import Coalitions, Floats, Game
from fedworth.estimators.shipping import node_copy, pack, unpack

ScoreBatches = Callable[[Sequence[Coalitions]], Iterator[Floats]]
_RETRIES = 10  # of a task whose worker died
_PARTS_PER_WORKER = 3  # so that none waits long for the slowest, and an autoscaler sees work waiting
_LEAST_PARTS = 32  # so that some are left for workers that join
_SECONDS_TO_CONNECT, _SECONDS_BETWEEN_LOOKS = 10, 1
_ADDRESSES = (
    "On one of its nodes, give the head's host:6379. From any other machine, give ray://host:10001, which "
    "needs fedworth[ray] there and on the head"
)

# In a worker process: the game that it last built, and the folder that game reads.
_built: dict[tuple[str, str], Game] = {}
_folders = ExitStack()


@contextmanager
def on_cluster(game: Game, cluster: str | bool) -> Iterator[ScoreBatches]:
    """Score batches on the cluster at that address, or with True on the one that Ray is connected to.

    A cluster with GPUs scores on those, unless the game asks for the CPU.
    """
    with refusing("A cluster needs Ray. Install fedworth[ray]", ImportError):
        import ray

    ours = not ray.is_initialized()
    try:
        if ours:
            _connect("auto" if cluster is True else str(cluster))
        yield _Workers(game).score
    finally:
        if ours:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    causes = (OSError, ValueError, RuntimeError, ImportError)
    with refusing(f"Cannot reach the Ray cluster {address!r}. {_ADDRESSES}. The cause", *causes):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("http", "https"):
            raise ValueError("that is the address of its dashboard.")
        if parts.port:  # Ray itself would try for minutes
            socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()
        ray.init(address=address, log_to_driver=False, logging_level="error")


class _Workers:
    def __init__(self, game: Game) -> None:
        import ray

        spec = game.spec()
        self._divisible, self._may_use_gpu = game.divisible, spec.may_use_gpu
        # Inside a dict, so that only a worker that has not built the game fetches them.
        self._parcel = {
            "name": uuid.uuid4().hex,
            "build": ray.put(pack(spec.build)),
            "files": {path.name: ray.put(np.fromfile(path, np.uint8)) for path in spec.files},
        }
        self._task = ray.remote(num_cpus=1, max_calls=0, max_retries=_RETRIES)(_score)

    def score(self, batches: Sequence[Coalitions]) -> Iterator[Floats]:
        import ray

        wanted = max(_LEAST_PARTS, _PARTS_PER_WORKER * self._capacity()[0])
        each = math.ceil(wanted / max(1, len(batches))) if self._divisible else 1
        groups = [np.array_split(batch, min(each, len(batch))) for batch in batches]
        unsent = (part for group in groups for part in group)
        sent: deque[Any] = deque()
        running: list[Any] = []
        for group in groups:
            with refusing("The cluster failed", ray.exceptions.RayError, ConnectionError):
                while len(sent) < len(group) or not set(islice(sent, len(group))).isdisjoint(running):
                    # Few are sent ahead, so an interruption leaves little running. Cancelling can crash Ray.
                    workers, on_gpus = self._capacity()
                    task = self._task.options(num_gpus=int(on_gpus))
                    for part in islice(unsent, max(0, _PARTS_PER_WORKER * workers - len(running))):
                        sent.append(task.remote(self._parcel, "cuda" if on_gpus else "cpu", part))
                        running.append(sent[-1])
                    ray.wait(running, timeout=_SECONDS_BETWEEN_LOOKS)
                    running = ray.wait(running, num_returns=len(running), timeout=0)[1]
                results = ray.get([sent.popleft() for _ in group])
            for refusal in (result for result in results if isinstance(result, FedworthError)):
                raise refusal
            yield np.concatenate(results)

    def _capacity(self) -> tuple[int, bool]:
        """The workers that there are now, and whether they have GPUs. A cluster may grow from none."""
        import ray

        resources = ray.cluster_resources()
        on_gpus = self._may_use_gpu and resources.get("GPU", 0) >= 1
        return max(1, int(resources.get("GPU" if on_gpus else "CPU", 0))), on_gpus


def _score(parcel: dict[str, Any], device: str, coalitions: Coalitions) -> Floats | FedworthError:
    """A refusal is returned, because Ray would bury a raised one in a traceback."""
    try:
        if (key := (parcel["name"], device)) not in _built:
            _built.clear()
            _folders.close()
            _built[key] = _build(parcel, device)
        return _built[key].scores(np.array(coalitions))
    except FedworthError as refusal:
        return refusal


def _build(parcel: dict[str, Any], device: str) -> Game:
    import ray

    def write(content: Any, file: IO[bytes]) -> None:
        file.write(ray.get(content).data)

    with ExitStack() as stack:
        files = {name: partial(write, content) for name, content in parcel["files"].items()}
        with refusing("A worker cannot store the run", OSError):
            folder = stack.enter_context(node_copy(parcel["name"], files))
        with refusing("A worker lacks a package. Install the same ones on every node", ImportError):
            game: Game = unpack(ray.get(parcel["build"]), device)(folder, device)
        if game.reads_files:
            _folders.push(stack.pop_all())
    return game
