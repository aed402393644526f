"""The command line, each command in a new process."""

import os
import subprocess
import sys
from functools import partial

from common import seconds

UNIT = "Time over that of `import torch`"


def rows(bench):
    def timed(*words, repeats=3, **environment):
        command = [sys.executable, *map(str, words)]
        run = partial(subprocess.run, command, check=True, capture_output=True, cwd=bench.folder)
        return seconds(partial(run, env=os.environ | environment), repeats)

    def commands(run):
        result = f"{run}.json"
        value = ["value", run, "--out", result, "--overwrite", "--device", bench.device]
        return {
            "--help": ["--help"],
            "inspect": ["inspect", run],
            "value": value,
            **{
                f"value --game {game}": ["value", run, "--game", game, "--device", bench.device]
                for game in ("or", "mr")
            },
            "pay": ["pay", result, "--pot", "10000"],
            "report": ["report", result, "--pot", "10000", "--overwrite"],
            "verify": ["verify", result],
            "verify --run": ["verify", result, "--run", run, "--device", bench.device],
        }

    unit = timed("-c", "import torch")
    small, large = (commands(bench.recorded(federation)) for federation in (bench.small(), bench.large()))
    for name in small:
        yield (
            f"`fedworth {name}`",
            UNIT,
            *(f"{timed('-m', 'fedworth', *words[name]) / unit:.2g}" for words in (small, large)),
        )
    # An empty cache stands for a new installation.
    cold = partial(timed, "-m", "fedworth", repeats=1, NUMBA_CACHE_DIR=str(bench.folder / "numba"))
    for name in ("first", "second"):
        yield (
            f"`fedworth value`, {name} run after installing",
            UNIT,
            *(f"{cold(*words['value']) / unit:.2g}" for words in (small, large)),
        )
