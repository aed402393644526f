"""Data to simulate on: MNIST, any folder of IDX files, and scikit-learn's digits."""

import gzip
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike

Examples = tuple[Tensor, Tensor]  # inputs and labels

# MNIST is by LeCun, Cortes and Burges. This is the mirror that torchvision uses.
MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_DIGITS_TEST_ROWS = 500


@dataclass(frozen=True)
class Data:
    train: Examples
    test: Examples

    @property
    def classes(self) -> int:
        return int(max(self.train[1].max(), self.test[1].max())) + 1


def load_data(source: PathLike) -> Data:
    """`mnist`, `digits` or a folder of IDX files, as images [rows, 1, height, width] in [0, 1].

    As in the paper, every class keeps the same number of training images: 5,420 for MNIST.
    """
    name = source.lower() if isinstance(source, str) else None
    if name == "digits":
        train, test, white = *_digits(), 16
    else:
        folder = _download_mnist() if name == "mnist" else Path(source).expanduser()
        train, test, white = _idx_examples(folder, "train"), _idx_examples(folder, "t10k|test"), 255
        if train[0].shape[1:] != test[0].shape[1:]:
            raise FedworthError(f"The training and test images in {folder} differ in size.")
    kept = _balanced(train[1])
    return Data(_tensors(train[0][kept], train[1][kept], white), _tensors(*test, white))


def _tensors(images: NDArray[Any], labels: NDArray[Any], white: int) -> Examples:
    return torch.from_numpy(images.astype(np.float32)).div_(white)[:, None], torch.from_numpy(
        labels.astype(np.int64)
    )


def _balanced(labels: NDArray[Any]) -> NDArray[np.intp]:
    classes, counts = np.unique(labels, return_counts=True)
    # The paper's splits deal out twentieths of a class.
    each = counts.min() // 20 * 20 or counts.min()
    return np.sort(np.concatenate([np.flatnonzero(labels == label)[:each] for label in classes]))


def _digits() -> tuple[tuple[NDArray[Any], NDArray[Any]], tuple[NDArray[Any], NDArray[Any]]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    test, train = np.split(np.random.default_rng(0).permutation(len(digits.target)), [_DIGITS_TEST_ROWS])
    return (digits.images[train], digits.target[train]), (digits.images[test], digits.target[test])


def _download_mnist() -> Path:
    import pooch

    folder = Path(pooch.os_cache("fedworth"), "mnist")
    problem = "Cannot download MNIST. Name a folder of its IDX files, or use 'digits'. The cause"
    with refusing(problem, OSError, ValueError):
        for name, digest in MNIST_SHA256.items():
            pooch.retrieve(MNIST_URL + name, f"sha256:{digest}", name, folder)
    return folder


def _idx_examples(folder: Path, part: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if not folder.is_dir():
        raise FedworthError(
            f"There is no folder {folder}. The data is 'mnist', 'digits' or a folder of IDX files."
        )
    images, labels = _read_idx(_find(folder, part, "images"), 3), _read_idx(_find(folder, part, "labels"), 1)
    if len(images) != len(labels) or not len(labels):
        raise FedworthError(
            f"{folder} has {len(images)} {part[-5:].strip('|')} images and {len(labels)} labels for them."
        )
    return images, labels


def _find(folder: Path, part: str, kind: str) -> Path:
    pattern = re.compile(rf"(?!\.)(.*)(?:{part})[-_.]{kind}[-_.]idx\d[-_.]ubyte(?:\.gz)?", re.IGNORECASE)
    # Some archives unpack each file into a folder of the same name.
    paths = sorted(
        [*folder.glob("*"), *folder.glob("*/*[bB][yY][tT][eE]*")], key=lambda path: len(path.parts)
    )
    found = {path: match[1] for path in paths if (match := pattern.fullmatch(path.name)) and path.is_file()}
    if not found:
        example = f"{part.split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FedworthError(f"{folder} has no file like {example} or {example}.gz.")
    nearest = [path for path in found if len(path.parts) == len(next(iter(found)).parts)]
    if len({(found[path], path.parent) for path in nearest}) > 1:
        names = ", ".join(sorted(str(path.relative_to(folder)) for path in nearest))
        raise FedworthError(f"{folder} holds several data sets ({names}). Name a folder with one.")
    return min(nearest)


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with refusing(f"Cannot read {path}", OSError, EOFError, zlib.error, ValueError):
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it is not an IDX file of unsigned bytes in {dimensions} dimensions.")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
        body = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if len(body) != math.prod(shape):
            raise ValueError(f"its header promises {math.prod(shape):,} bytes, but it holds {len(body):,}.")
        return body.reshape(shape)
