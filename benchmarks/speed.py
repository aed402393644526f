"""Every path, on a small and a large input, timed beside a plain baseline in the same run.

It prints the table of docs/benchmarks.md. Runs are written under TMPDIR, so that is the disk measured.
"""

import tempfile
from pathlib import Path

from common import arguments
from timed import commands, deep, recording, retraining, valuing
from timed.bench import Bench

PARTS = {
    "shapes": valuing.shapes,
    "options": valuing.options,
    "cnn": deep.cnn,
    "resnet": deep.resnet,
    "retraining": retraining.rows,
    "recording": recording.rows,
    "commands": commands.rows,
}

if __name__ == "__main__":
    chosen = arguments(__doc__, *PARTS)
    print("| Path | Figure | Small | Large |\n|---|---|--:|--:|")
    for name in chosen.only:
        with tempfile.TemporaryDirectory() as scratch:
            for row in PARTS[name](Bench(chosen.data, Path(scratch), chosen.device)):
                print("|", " | ".join(row), "|", flush=True)
