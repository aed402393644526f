"""CoCoA+ training, recorded so that `fedworth.value` can say what each device contributed."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from fedworth.clients import Client
from fedworth.crowd import Fit, Round, train
from fedworth.crowd.domains import Floats
from fedworth.files import PathLike
from fedworth.run import Recorder


def record(
    path: PathLike,
    devices: Mapping[Any, Any],
    loss: str = "ridge",
    theta: float | Mapping[Any, float] = 0.5,
    *,
    max_rounds: int,
    intercept: bool = True,
    **settings: Any,
) -> Fit:
    """`fedworth.crowd.train`, stored in the folder `path` as a run of `nn.Linear(features, 1, intercept)`.

    A device's model is the one its own subproblem ends on. The new global model is their plain mean.
    """

    def state(model: Floats) -> dict[str, torch.Tensor]:
        vector = torch.tensor(model, dtype=torch.float32)
        return {"weight": vector[None, :-1], "bias": vector[-1:]} if intercept else {"weight": vector[None]}

    with ExitStack() as stack:
        recorder: Recorder | None = None

        def store(_: Round, models: dict[Client, Floats], mean: Floats) -> None:
            nonlocal recorder
            # Opened only now, so that refused settings leave no empty run behind.
            recorder = recorder or stack.enter_context(Recorder(path, state(0 * mean)))
            states = {name: state(model) for name, model in models.items()}
            recorder.add_round(states, dict.fromkeys(states, 1), state(mean))

        return train(
            devices, loss, theta, max_rounds=max_rounds, intercept=intercept, watch=store, **settings
        )
