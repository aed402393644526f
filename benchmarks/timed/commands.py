"""The command line, each command in a new process."""

import subprocess
import sys
from functools import partial

from common import seconds

UNIT = "Time over that of `import torch`"


def rows(bench):
    def timed(*words):
        command = [sys.executable, *map(str, words)]
        run = partial(subprocess.run, command, check=True, capture_output=True, cwd=bench.folder)
        return seconds(run, repeats=3)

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
