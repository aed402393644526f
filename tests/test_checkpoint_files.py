"""Checkpoints as training scripts and libraries save them."""

import argparse
import collections
import datetime
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedworth import FedworthError
from fedworth.integrations.array_files import read_checkpoint
from fedworth.integrations.arrays import named

STATE = {"fc.weight": torch.arange(6.0).view(2, 3), "fc.bias": torch.ones(2), "scale": torch.tensor(0.5)}
ARRAYS = {key: tensor.numpy() for key, tensor in STATE.items()} | {
    "fc.weight": np.asfortranarray(STATE["fc.weight"].numpy().astype(">f4"))
}


class AttributeDict(dict):
    pass


METADATA = {
    "epoch": 3,
    "val_loss": torch.tensor(0.3),
    "best_score": np.float64(0.5),
    "args": argparse.Namespace(rate=0.1, folder=Path("out")),
    "hyper_parameters": AttributeDict(width=3),
    "saved": datetime.datetime(2024, 1, 2),
    "counts": collections.defaultdict(list, a=[1]),
    "recent": collections.deque([0.1, 0.2]),
    "classes": np.array(["cat", "dog"]),
    "rng_state": torch.zeros(8, dtype=torch.uint8),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
}


def shards(path, names=("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")):
    folder = path if not path.suffix else path.parent
    folder.mkdir(exist_ok=True)
    where = {key: names[key == "scale"] for key in STATE}
    for name in names:
        save_file({key: STATE[key] for key in STATE if where[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", lambda path: torch.save({"model": STATE, **METADATA}, path)),
        ("a.pt", lambda path: torch.save({**STATE, **METADATA}, path)),
        ("a.pt", lambda path: torch.save({"generator": STATE, **METADATA}, path)),
        ("a.pt", lambda path: torch.save({"model": {"depth": 2}, "state_dict": STATE}, path)),
        ("a.pt", lambda path: torch.save({"model": {"state_dict": ARRAYS, "name": "x"}}, path)),
        ("a.pkl", lambda path: torch.save(STATE, path)),
        *[("a.pkl", lambda path, p=p: path.write_bytes(pickle.dumps(ARRAYS, p))) for p in (2, 4, 5)],
        ("a.npy", lambda path: np.save(path, ARRAYS)),
        ("a.npz", lambda path: np.savez(path, **ARRAYS, round=3, note="fine", config={"rate": 0.1})),
        ("a.npz", lambda path: np.savez_compressed(path, weights=ARRAYS, num_examples=30)),
        ("model.safetensors.index.json", shards),
        ("model-00002-of-00002.safetensors", shards),
        ("checkpoint-30", shards),
    ],
)
def test_the_model_is_found(tmp_path, name, save):
    save(tmp_path / name)
    torch.testing.assert_close(named(read_checkpoint(tmp_path / name), None, ""), STATE, rtol=0, atol=0)


def test_a_missing_shard_is_refused(tmp_path):
    shards(tmp_path / "a")
    (tmp_path / "a/model-00002-of-00002.safetensors").unlink()
    for name in ("a", "a/model-00001-of-00002.safetensors"):
        with pytest.raises(
            FedworthError, match=r"2 shards, and model-00002-of-00002\.safetensors is missing"
        ):
            read_checkpoint(tmp_path / name)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            {"model": nn.Linear(2, 2), "epoch": 3},
            r"Python objects \(torch.nn.modules.linear.Linear at 'model'",
        ),
        ({"student": STATE, "teacher": STATE}, r"several models \(student, teacher\)"),
        (STATE | {"fc.bias": argparse.Namespace()}, "argparse.Namespace at 'fc.bias'"),
    ],
)
def test_a_checkpoint_without_one_plain_model_is_refused(tmp_path, saved, message):
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(FedworthError, match=message):
        read_checkpoint(tmp_path / "a.pt")


def test_what_a_pickle_names_is_never_called(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    saved = {"model": ARRAYS, "hook": Touches()}
    torch.save(saved, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", saved)
    np.savez(tmp_path / "a.npz", **saved)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    allowed = torch.serialization.get_safe_globals()
    for suffix in ("pt", "npy", "npz", "pkl"):
        assert read_checkpoint(tmp_path / f"a.{suffix}").keys() == STATE.keys()
    assert not (tmp_path / "touched").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_unnamed_arrays_may_lack_the_buffers_or_the_frozen_layers():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    model[0].requires_grad_(False)
    state, parameters = model.state_dict(), dict(model.named_parameters())
    for keys, names in [
        (list(state), list(parameters)),
        (list(state), [key for key in state if "num_batches" not in key]),
        (model, list(state)),
        (model, list(parameters)),
        (model, list(parameters)[2:]),
    ]:
        arrays = {f"arr_{place}": state[name] for place, name in enumerate(names)}
        torch.testing.assert_close(named(arrays, keys, ""), {name: state[name] for name in names})
    with pytest.raises(FedworthError, match=r"1 unnamed arrays.*6 parameters"):
        named({"0": state["0.bias"]}, model, "")


def test_the_format_that_pytorch_cannot_read_safely_is_refused_with_the_cure(tmp_path):
    torch.save(STATE, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(FedworthError, match=r"before 1\.6.*save it again"):
        read_checkpoint(tmp_path / "a.pt")
