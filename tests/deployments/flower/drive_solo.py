"""Run the app beside this file on two nodes, with its runs in the working folder."""

from pathlib import Path

from deploy import Deployment

with Deployment(Path.cwd() / "home") as deployment:
    deployment.start_link()
    for partition, name in enumerate(["alice", "bob"]):
        deployment.start_node(name, partition)
    deployment.flwr(
        "run", Path(__file__).parent / "solo_app", "--stream", "--run-config", f"folder='{Path.cwd()}'"
    )
