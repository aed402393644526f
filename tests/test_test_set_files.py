import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import fedworth
from fedworth import FedworthError
from fedworth.cli.loading import load_test_set
from tests.federations import TEST

X, Y = (part.numpy() for part in TEST)


def table(label="label"):
    frame = pd.DataFrame(X.astype(float)).add_prefix("f")
    frame.insert(3, label, Y)
    return frame


def factory():
    return TEST


@pytest.mark.parametrize(
    ("name", "save", "label"),
    [
        ("t.npz", lambda path: np.savez(path, y=Y, x=X), None),
        ("t.npz", lambda path: np.savez(path, X, Y), None),
        ("t.npz", lambda path: np.savez(path, x_train=-X, y_train=Y, X_test=X, y_test=Y), None),
        ("t.npz", lambda path: np.savez(path, x=-X, y=Y, x_val=X, y_val=Y), "y_val"),
        ("t.npz", lambda path: np.savez(path, scans=X, outcome=Y), "outcome"),
        (
            "t.safetensors",
            lambda path: save_file({"inputs": TEST[0], "labels": TEST[1], "ids": -TEST[1]}, path),
            None,
        ),
        ("t.pt", lambda path: torch.save(TEST, path), None),
        ("t.csv", lambda path: table().to_csv(path), None),
        ("t.CSV", lambda path: table("Outcome").to_csv(path, sep=";", decimal=",", index=False), "outcome"),
        ("t.xlsx", lambda path: table("Target").to_excel(path, index=False), None),
        ("t.parquet", lambda path: table("Class").set_index(np.arange(400)[::-1]).to_parquet(path), None),
        ("t.parquet", lambda path: pd.DataFrame({"row": list(X), "y": Y}).to_parquet(path), None),
    ],
)
def test_a_file_gives_the_values_of_its_tensors(run, trained, tmp_path, name, save, label):
    save(tmp_path / name)
    test = load_test_set(str(tmp_path / name), label)
    assert fedworth.value(run, trained.model, test).values == fedworth.value(run, trained.model, TEST).values


def test_nested_lists_keep_their_shape_and_type(tmp_path):
    tokens = np.arange(24).reshape(4, 2, 3)
    pd.DataFrame({"tokens": tokens.tolist(), "label": range(4)}).to_parquet(tmp_path / "t.parquet")
    np.testing.assert_array_equal(load_test_set(str(tmp_path / "t.parquet"))[0], tokens, strict=True)


def test_a_factory():
    assert load_test_set(f"{__name__}:factory") is TEST
    with pytest.raises(FedworthError, match="--label is for a test set in a file"):
        load_test_set(f"{__name__}:factory", "y")


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("t.npz", lambda path: None, "no file"),
        ("t.py", lambda path: None, "Name the function"),
        ("t.npz", lambda path: np.savez(path, a=X, b=Y), r"\(a, b\).*--label"),
        ("t.npz", lambda path: np.savez(path, a=X, b=X, y=Y), "Save the inputs as x"),
        ("t.npz", lambda path: np.savez(path, x_train=X, y_train=Y), "--label"),
        ("t.csv", lambda path: table("outcome").to_csv(path), "no column 'label'.*--label"),
        ("t.csv", lambda path: table().assign(y=Y).to_csv(path), "2 columns.*--label"),
        ("t.csv", lambda path: table().assign(label="cat").to_csv(path), "Every label.*'cat'.*--classes"),
        ("t.csv", lambda path: table()[["label"]].to_csv(path, index=False), "no inputs"),
        (
            "t.parquet",
            lambda path: table().assign(label="cat").to_parquet(path),
            "Every label.*'cat'.*--classes",
        ),
        ("t.parquet", lambda path: pd.DataFrame({"x": [[1], [1, 2]], "y": 0}).to_parquet(path), "one length"),
        ("t.parquet", lambda path: path.write_text("cut short"), "Cannot read"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(FedworthError, match=message):
        load_test_set(str(tmp_path / name))
