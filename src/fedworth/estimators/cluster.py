"""Scoring coalitions on a Ray cluster."""

import math
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedworth.errors import FedworthError, refusing
from fedworth.estimators.game import Coalitions, Floats, Game

ScoreBatches = Callable[[Sequence[Coalitions]], Iterator[Floats]]
_RETRIES = 10  # of a task whose worker died
_PARTS_PER_WORKER = 3  # so that none waits long for the slowest

# In a worker process: the game that it last built, and the folder that game reads.
_built: dict[str, Game] = {}
_folders = ExitStack()


@contextmanager
def on_cluster(game: Game, cluster: str | bool) -> Iterator[ScoreBatches]:
    """Score batches on the cluster at that address, or with True on the one that Ray is connected to.

    A cluster with GPUs scores on those, unless the game asks for the CPU.
    """
    with refusing("A cluster needs Ray. Install fedworth[ray]", ImportError):
        import ray

    ours = not ray.is_initialized()
    if ours:
        with refusing(f"Cannot reach the Ray cluster {cluster!r}", ConnectionError, ValueError, RuntimeError):
            ray.init(
                address="auto" if cluster is True else cluster, log_to_driver=False, logging_level="error"
            )
    try:
        spec, resources = game.spec(), ray.cluster_resources()
        on_gpus = spec.may_use_gpu and resources.get("GPU", 0) >= 1
        workers = max(1, int(resources.get("GPU" if on_gpus else "CPU", 0)))
        with refusing("Cannot send the game to the cluster", TypeError):
            # Inside a dict, so that only a worker that has not built the game fetches them.
            parcel = {
                "name": uuid.uuid4().hex,
                "build": ray.put(spec.build),
                "files": {path.name: ray.put(np.fromfile(path, np.uint8)) for path in spec.files},
                "device": "cuda" if on_gpus else "cpu",
            }
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_calls=0, max_retries=_RETRIES)(_score)

        def score(batches: Sequence[Coalitions]) -> Iterator[Floats]:
            parts = math.ceil(_PARTS_PER_WORKER * workers / max(1, len(batches))) if game.divisible else 1
            submitted = (
                [remote.remote(parcel, part) for part in np.array_split(batch, min(parts, len(batch)))]
                for batch in batches
            )
            # Only a few are sent ahead, so an interruption leaves little running. Cancelling can crash Ray.
            ahead = deque(islice(submitted, _PARTS_PER_WORKER * workers))
            while ahead:
                group = ahead.popleft()
                ahead.extend(islice(submitted, 1))
                with refusing("The cluster failed", ray.exceptions.RayError):
                    results = ray.get(group)
                for refusal in (result for result in results if isinstance(result, FedworthError)):
                    raise refusal
                yield np.concatenate(results)

        yield score
    finally:
        if ours:
            ray.shutdown()


def _score(parcel: dict[str, Any], coalitions: Coalitions) -> Floats | FedworthError:
    """A refusal is returned, because Ray would bury a raised one in a traceback."""
    try:
        if parcel["name"] not in _built:
            _build(parcel)
        return _built[parcel["name"]].scores(np.array(coalitions))
    except FedworthError as refusal:
        return refusal


def _build(parcel: dict[str, Any]) -> None:
    import ray

    _built.clear()
    _folders.close()
    folder = Path(_folders.enter_context(tempfile.TemporaryDirectory(prefix="fedworth-")))
    for name, content in parcel["files"].items():
        ray.get(content).tofile(folder / name)
    game = _built[parcel["name"]] = ray.get(parcel["build"])(folder, parcel["device"])
    # Updates can reveal training data, so they stay on this disk no longer than they must.
    if not game.reads_files:
        _folders.close()
