"""Run the app on a SuperLink and three SuperNodes on this machine, and print the payouts.

python deploy.py [RUN]
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Deployment:
    """Flower's programs on loopback, with their settings and logs in the folder `home`."""

    def __init__(self, home, tls=None):
        self.home, self.port, self.processes = Path(home), free_port(), {}
        self.environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        self.link_options = self.node_options = ["--insecure"]
        security = "insecure = true"
        if tls:  # which nodes need in order to authenticate
            certificate, key = tls
            self.link_options = [
                "--ssl-ca-certfile",
                certificate,
                "--ssl-certfile",
                certificate,
                "--ssl-keyfile",
                key,
            ]
            self.node_options = ["--root-certificates", certificate]
            security = f"root-certificates = '{certificate}'"
        link = f'[superlink.here]\naddress = "127.0.0.1:{self.port}"\n{security}\n'
        (self.home / "config.toml").write_text(f'[superlink]\ndefault = "here"\n{link}')

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def start_link(self):
        self._start("link", "flower-superlink", self.port, self.link_options)

    def start_node(self, name, partition, *options):
        config = [
            "--superlink",
            f"127.0.0.1:{self.port}",
            "--node-config",
            f'name="{name}" partition-id={partition}',
        ]
        self._start(name, "flower-supernode", free_port(), [*config, *self.node_options, *options])

    def flwr(self, *arguments, **options):
        return subprocess.run(["flwr", *map(str, arguments)], env=self.environment, check=True, **options)

    def stop(self, name):
        process = self.processes.pop(name)
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _start(self, name, program, port, options):
        log = self.home / f"{name}.log"
        command = [program, "--host", "127.0.0.1", "--port", str(port), *map(str, options)]
        with log.open("a") as output:
            self.processes[name] = subprocess.Popen(
                command, env=self.environment, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 300
        while not is_open(port):
            if self.processes[name].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{program} did not start:\n{log.read_text()}")
            time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    run = Path(sys.argv[1] if len(sys.argv) > 1 else "run").absolute()
    with tempfile.TemporaryDirectory() as home, Deployment(home) as deployment:
        deployment.start_link()
        for partition, name in enumerate(["alice", "bob", "carol"]):
            deployment.start_node(name, partition)
        deployment.flwr("run", Path(__file__).parent, "--stream", "--run-config", f"run='{run}'")
