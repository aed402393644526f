import gzip
import hashlib
import http.server
import threading
from functools import partial

import numpy as np
import pytest
import torch

from fedworth import FedworthError
from fedworth.simulation import datasets, load_data

NAMES = list(datasets.MNIST_SHA256)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype(np.uint8).tobytes()
    )


def write(folder, rename=lambda name: name):
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(256, size=(50, 4, 4)),
        np.arange(50) % 2 + (np.arange(50) > 45),
        np.ones((9, 4, 4)),
        np.arange(9) % 3,
    ]
    for name, array in zip(map(rename, NAMES), arrays, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(idx(array)) if name.lower().endswith(".gz") else idx(array))
    return folder


@pytest.mark.parametrize(
    "rename",
    [
        str.upper,
        lambda name: name[:-3],
        lambda name: name[:-3].replace("-idx", ".idx"),
        lambda name: f"raw/{name}",
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    ],
)
def test_idx_folders_as_they_come(tmp_path, rename):
    clean, found = load_data(write(tmp_path / "clean")), load_data(write(tmp_path / "other", rename))
    torch.testing.assert_close([*found.train, *found.test], [*clean.train, *clean.test])
    assert found.train[1].bincount().tolist() == [2, 2, 2]
    assert found.test[0].unique().item() == pytest.approx(1 / 255)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / NAMES[1]).unlink(), "no file like train-labels"),
        (
            lambda folder: (folder / NAMES[0]).write_bytes((folder / NAMES[0]).read_bytes()[:-20]),
            "Cannot read",
        ),
        (lambda folder: (folder / NAMES[0]).write_bytes(gzip.compress(b"<html>")), "not an IDX file"),
        (
            lambda folder: (folder / NAMES[3]).write_bytes(gzip.compress(idx(np.ones(8)))),
            "9 test images and 8 labels",
        ),
        (lambda folder: write(folder, lambda name: f"other-{name}"), "several data sets"),
    ],
)
def test_bad_idx_folders(tmp_path, damage, message):
    damage(write(tmp_path))
    with pytest.raises(FedworthError, match=message):
        load_data(tmp_path)


def test_mnist_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=write(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "MNIST_URL", f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(FedworthError, match=r"Cannot download MNIST.*SHA256"):
            load_data("mnist")
        digests = {name: hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in NAMES}
        monkeypatch.setattr(datasets, "MNIST_SHA256", digests)
        first = load_data("mnist")
        server.shutdown()
    assert load_data("MNIST").train[0].equal(first.train[0])
