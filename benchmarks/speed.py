"""Every path, on a small and a large input, timed beside a plain baseline in the same run.

It prints the tables of docs/benchmarks.md. Runs are written under TMPDIR, so that is the disk measured.
"""

import tempfile
from pathlib import Path

from common import arguments
from timed import commands, first_calls, recording, retraining, valuing
from timed.bench import Bench

SIZES = ("Path", "Figure", "Small", "Large")
PARTS = {
    "models": (first_calls.HEADINGS, first_calls.rows),
    "resnet": (first_calls.HEADINGS, first_calls.resnet),
    "options": (SIZES, valuing.options),
    "cut-off": (SIZES, valuing.cut_off),
    "retraining": (SIZES, retraining.rows),
    "recording": (SIZES, recording.rows),
    "commands": (SIZES, commands.rows),
}

if __name__ == "__main__":
    chosen = arguments(__doc__, *PARTS)
    for name in chosen.only:
        headings, rows = PARTS[name]
        print("\n|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
        with tempfile.TemporaryDirectory() as scratch:
            for row in rows(Bench(chosen.data, Path(scratch), chosen.device)):
                print("|", " | ".join(row), "|", flush=True)
