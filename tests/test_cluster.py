import json
import pickle
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fedworth
from fedworth.estimators.shipping import node_copy, unpack
from tests.deployments import HERE, run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    folder = tmp_path_factory.mktemp("ray")
    run_script(HERE / "ray_cluster.py", folder=folder)
    return folder


def builds(folder):
    return zip(*(line.split(" ", 3) for line in (folder / "builds").read_text().splitlines()), strict=True)


@pytest.mark.frameworks
def test_every_way_to_score_gives_the_local_values(folder):
    found = json.loads((folder / "found.json").read_text())
    assert len(found) == 18
    assert {"from a laptop", "a class in a file", "evaluate blend", "predictions"} <= found.keys()
    for name, (local, remote) in found.items():
        assert remote == pytest.approx(local, abs=1e-12), name
    assert (folder / "refusal").read_text().startswith("The utility must return one number per coalition")


@pytest.mark.frameworks
def test_the_sampled_rows_were_fewer_than_all_and_the_local_ones(folder):
    local, remote = json.loads((folder / "sampled.json").read_text())
    assert remote == local
    assert min(local) < max(local)


@pytest.mark.frameworks
def test_a_cluster_grows_from_no_workers_and_survives_a_killed_one(folder):
    workers, nodes, *_ = builds(folder)
    assert (folder / "killed").exists()
    assert len(set(workers)) == len(workers) < 8
    assert len(set(nodes)) == 2
    in_flight = json.loads((folder / "in_flight.json").read_text())
    assert (in_flight[0], max(in_flight)) == (3, 6)


@on_linux
@pytest.mark.frameworks
def test_workers_share_one_copy_of_the_run_and_leave_none_behind(folder):
    *_, copies, places = builds(folder)
    assert copies[0] == copies[1]
    assert not [path for place in places for path in Path(place).glob("*") if not path.is_symlink()]


@on_linux
def test_a_shared_copy_has_no_name_and_outlives_its_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    written = []
    files = {"round": lambda file: written.append(file.write(b"private"))}
    (first := node_copy("game", files)).__enter__()
    with node_copy("game", files) as second:
        first.__exit__(None, None, None)
        assert ((second / "round").read_bytes(), written) == (b"private", [7])
        assert all(path.is_dir() or path.is_symlink() for path in tmp_path.rglob("*"))
    assert not list(tmp_path.iterdir())


def test_tensors_from_the_drivers_gpu_load_on_a_cpu_worker(monkeypatch):
    model = torch.nn.Linear(2, 1)
    model.scale = torch.tensor([3.0])  # no buffer, so `model.cpu()` would not move it
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        packed = pickle.dumps(model)
    assert b"cuda:7" in packed
    arrived = unpack(packed, "cpu")
    torch.testing.assert_close((arrived.weight, arrived.scale), (model.weight, model.scale))


def test_a_cluster_without_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fedworth.FedworthError, match=r"fedworth\[ray\]"):
        fedworth.shapley(lambda coalitions: coalitions.sum(1), 3, cluster=True)


@pytest.mark.parametrize("scheme", ["", "ray://", "http://"])
def test_an_address_that_does_not_answer_is_refused_with_both_forms(monkeypatch, scheme):
    ray = SimpleNamespace(is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", ray)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(fedworth.FedworthError, match=r"host:6379.*ray://host:10001"):
            fedworth.shapley(lambda s: s.sum(1), 3, cluster=f"{scheme}127.0.0.1:{deaf.getsockname()[1]}")
