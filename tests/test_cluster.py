import json
import sys
from importlib.util import find_spec

import pytest

import fedworth
from tests.deployments import HERE, run_script


@pytest.mark.frameworks
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_two_nodes_give_the_local_values_even_if_a_worker_is_killed(tmp_path):
    run_script(HERE / "ray_cluster.py", folder=tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    assert len(found) == 11
    for name, (local, remote) in found.items():
        assert remote == pytest.approx(local, abs=1e-12), name

    assert (tmp_path / "killed").exists()
    workers, nodes = zip(*map(str.split, (tmp_path / "builds").read_text().splitlines()), strict=True)
    assert len(set(workers)) == len(workers) < 8
    assert len(set(nodes)) == 2
    assert (tmp_path / "refusal").read_text().startswith("The utility must return one number per coalition")


def test_a_cluster_without_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fedworth.FedworthError, match=r"fedworth\[ray\]"):
        fedworth.shapley(lambda coalitions: coalitions.sum(1), 3, cluster=True)
