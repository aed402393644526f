"""The studies at full size and scaled down, and the files they write."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import avg_pool2d

from fedworth.errors import FedworthError, whole_number
from fedworth.games import Replay
from fedworth.run.states import digest
from fedworth.scoring.module.network import find_device
from fedworth.simulation import Data, Training
from fedworth.studies import crowd, fidelity, paper, plots
from fedworth.studies.checkpoint import Checkpoint

SCALED_DOWN = "Scaled down, in rows, pixels and repetitions: this shows the outputs, not the findings."
_QUICK_ROWS, _QUICK_TEST_ROWS, _QUICK_SIDE = 1000, 500, 14
_FIDELITY_ROWS = 12_000


class Reproduction:
    def __init__(self, data: Data, folder: Path, quick: bool, seed: int, device: str) -> None:
        self._quick, self._seed, self._device = (
            quick,
            whole_number("The seed", seed, least=0),
            str(find_device(device)),
        )
        settings = {"data": digest([*data.train, *data.test]), "quick": quick, "seed": seed}
        self._checkpoint = Checkpoint(folder, settings | {"replay": Replay.revision})
        self._whole = self._data = data
        if quick:
            kept = np.random.default_rng(seed).permutation(len(data.test[1]))[:_QUICK_TEST_ROWS]
            self._data = Data(
                (_smaller(data.train[0]), data.train[1]), (_smaller(data.test[0][kept]), data.test[1][kept])
            )
        self._caption = "Scaled down (--quick)" if quick else ""

    def paper(self, clients: Sequence[int], retrain_up_to: int) -> pd.DataFrame:
        if not set(clients) <= {5, 10}:
            raise FedworthError(
                f"The paper's experiment has 5 or 10 clients, not {sorted(set(clients) - {5, 10})[0]}."
            )
        scale = paper.Scale(Training())
        if self._quick:
            rows = min(_QUICK_ROWS, len(self._data.train[1]))
            scale = paper.Scale(Training(epochs=2, rate=0.1), rows, repetitions=2, retrainings=1)
        sizes = sorted(set(clients))
        runs = paper.run_experiment(
            self._data, scale, sizes, retrain_up_to, self._seed, self._device, self._checkpoint
        )
        summary = paper.summarise(runs)
        self._write(runs, "paper-runs.csv")
        self._write(summary, "paper-summary.csv")
        plots.plot_paper(summary, self._checkpoint.folder, self._caption)
        return summary

    def fidelity(self) -> pd.DataFrame:
        rows, repetitions = (_FIDELITY_ROWS // 3, 1) if self._quick else (_FIDELITY_ROWS, 3)
        errors = fidelity.run_study(self._data, rows, repetitions, self._seed, self._device, self._checkpoint)
        self._write(errors, "fidelity.csv")
        plots.plot_fidelity(errors, self._checkpoint.folder, self._caption)
        return errors

    def crowd(self) -> list[str]:
        return crowd.reproduce(self._whole, self._checkpoint.folder, quick=self._quick, seed=self._seed)

    def _write(self, table: pd.DataFrame, name: str) -> None:
        if "shares" in table:
            shares = pd.DataFrame(table["shares"].tolist()).rename(columns=lambda i: f"share_{i + 1}")
            table = table.drop(columns="shares").join(shares)
        table.assign(scaled_down=self._quick).to_csv(
            self._checkpoint.folder / name, index=False, float_format="%.6g"
        )


def _smaller(images: Tensor) -> Tensor:
    return avg_pool2d(images, max(1, min(images.shape[2:]) // _QUICK_SIDE))
