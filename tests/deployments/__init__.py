"""Running real frameworks so that they reach nothing but loopback."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import fedworth

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@cache
def _namespace():
    """The start of a command that has only loopback, where the system allows that."""
    command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    with suppress(OSError):
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return []


def run_script(script, *arguments, folder, path=()):
    """Run a Python script in `folder`, and return what it printed."""
    home, log = folder / "home", folder / "output.log"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    imports = [HERE / "site", Path(fedworth.__file__).parent.parent, *path]
    environment = (
        os.environ | QUIET | {"HOME": str(home), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    )
    environment["PYTHONPATH"] = os.pathsep.join(map(str, imports))
    command = [*_namespace(), sys.executable, *map(str, [script, *arguments])]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    with suppress(subprocess.TimeoutExpired):
        process.wait(900)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # whatever it left running
    assert process.wait() == 0, log.read_text()[-6000:]
    return log.read_text()
