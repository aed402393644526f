import json

import numpy as np
import openpyxl
import pytest
import torch
from safetensors.torch import save_file

import fedworth
from fedworth import Run
from fedworth.run import Solo
from tests.federations import TEST

SAVERS = {
    "safetensors": save_file,
    "pt": torch.save,
    "ckpt": lambda state, path: torch.save({"epoch": 3, "state_dict": state, "optimizer": {}}, path),
    "npz": lambda state, path: np.savez(path, **state),
}


@pytest.fixture
def rows(trained, tmp_path):
    """A listing's rows, with the files in every format."""

    def saved(state, name, place):
        suffix = list(SAVERS)[place % len(SAVERS)]
        SAVERS[suffix](state, tmp_path / "files" / f"{name}.{suffix}")
        return f"files/{name}.{suffix}"

    (tmp_path / "files").mkdir()
    rows = [[0, "global", "", saved(trained.initial, "initial", 0)]]
    for number, (models, weights, aggregate) in enumerate(trained.rounds, 1):
        rows += [[number, c, weights[c], saved(models[c], f"{c}{number}", i)] for i, c in enumerate(models)]
        rows.append([number, "global", "", saved(aggregate, f"global{number}", number)])
    return rows


@pytest.fixture
def record(cli, tmp_path):
    def call(rows, *options, header="round,client,weight,file", separator=","):
        lines = [header, *(separator.join(map(str, row)) for row in rows)]
        (tmp_path / "listing.csv").write_text("\n".join(lines), "utf-8")
        return cli("record", tmp_path / "listing.csv", tmp_path / "made", *options)

    return call


def test_the_run_is_the_one_that_a_recorder_makes(rows, record, run, tmp_path):
    status, out, _ = record(rows[::-1], "--json")
    assert (status, json.loads(out)["fingerprint"]) == (0, Run(run).fingerprint)
    assert "is not empty" in record(rows)[2]
    assert Run(tmp_path / "made").fingerprint == Run(run).fingerprint


def test_a_listing_as_people_save_it(rows, record, run):
    rows = [
        [n + 7, c.replace("global", "Server"), w and f"{w},0", f.replace("/", "\\")] for n, c, w, f in rows
    ]
    _, out, _ = record(rows, header="Our rounds\n\nRound;Site;Num examples;Checkpoint", separator=";")
    assert Run(run).fingerprint in out


def test_an_accent_may_be_spelled_either_way(rows, record, run, tmp_path):
    (tmp_path / rows[1][3]).rename(tmp_path / "Zo\u00eb.safetensors")
    rows[1][3] = "Zoe\u0308.safetensors"
    assert Run(run).fingerprint in record(rows)[1]


def test_a_spreadsheet(rows, cli, run, tmp_path):
    book = openpyxl.Workbook()
    for row in [["round", "client", "weight", "file"], *rows[1:]]:
        book.active.append(row)
    book.save(tmp_path / "listing.xlsx")
    _, out, _ = cli(
        "record", tmp_path / "listing.xlsx", tmp_path / "made", "--initial", tmp_path / rows[0][3]
    )
    assert Run(run).fingerprint in out


def test_missing_aggregates_are_computed_and_not_called_checked(rows, record, trained, run, tmp_path):
    rows = [row for row in rows if row[1] != "global" or row[0] in (0, 2)]
    assert "lists no global model" in record(rows, "--server", "fedadam")[2]
    status, out, _ = record(rows)
    assert (status, "In 3 of 4 rounds" in out, "Every aggregate" in out) == (0, True, False)
    values = [fedworth.value(path, trained.model, TEST).values for path in (tmp_path / "made", run)]
    assert values[0] == pytest.approx(values[1])


def test_unnamed_differences(rows, record, trained, tmp_path):
    before = [trained.initial, *(aggregate for _, _, aggregate in trained.rounds)]
    for row in (row for row in rows if row[1] != "global"):
        model, row[3] = trained.rounds[row[0] - 1][0][row[1]], f"{row[1]}{row[0]}.npz"
        np.savez(tmp_path / row[3], *(model[key] - before[row[0] - 1][key] for key in model))
    assert "numbered, not named" in record(rows, "--differences")[2]
    status, out, _ = record(rows, "--differences", "--model", "tests.federations:perceptron")
    assert (status, "Every aggregate is its round's weighted mean" in out) == (0, True)


def test_wrong_weights_are_stored_and_reported(rows, record, tmp_path):
    rows[6][2] *= 2
    status, _, err = record(rows)
    assert (status, "not FedAvg: in round 2" in err, len(Run(tmp_path / "made").rounds)) == (1, True, 4)


@pytest.mark.parametrize(
    ("row", "column", "cell", "message"),
    [
        (6, 3, "nowhere.pt", "row 8, column 'file': there is no file"),
        (6, 3, "files/a1.safetensors", "already listed for client 'a' in round 1"),
        (6, 2, -3, "client 'a' needs a weight of 0 or more in round 2"),
        (6, 2, "", "client 'a' needs a weight"),
        (6, 2, "many", "'many' is not a finite number"),
        (6, 1, "b", "round 2 already lists 'b'"),
        (6, 1, "A", "is 'A' the same as 'a'?"),
        (6, 0, 9, "no round 5"),
        (5, 2, 100, "marks the server's model"),
        (0, 0, 1, "round 1 already has a global model"),
        (0, 0, 5, "does not give the model that training began from"),
        (6, 3, "listing.csv", "must end in one of"),
    ],
)
def test_a_bad_listing_is_refused(rows, record, tmp_path, row, column, cell, message):
    rows[row][column] = cell
    status, _, err = record(rows)
    assert (status, message in err, err.count("\n")) == (1, True, 1), err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["files", "listing.csv"]


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("x.pt", lambda path: torch.save(torch.nn.Linear(2, 2), path), "holds Python objects"),
        ("x.pt", lambda path: torch.save({"0.bias": torch.ones(3)}, path), "In round 4, client 'd' ("),
        ("x.pt", lambda path: torch.save({"0.bias": "text"}, path), "a str at '0.bias'"),
        (
            "x.pt",
            lambda path: torch.save({"model": TEST, "net": TEST}, path),
            "several models",
        ),
        ("x.npz", lambda path: np.savez(path, w=np.array([{}])), "a list at 'w'"),
        *[(f"x.{suffix}", lambda path: path.write_text("cut short"), "Cannot read") for suffix in SAVERS],
    ],
)
def test_a_bad_checkpoint_is_refused_and_leaves_nothing(rows, record, tmp_path, name, save, message):
    save(tmp_path / "files" / name)
    rows[-2][3] = f"files/{name}"
    status, _, err = record(rows)
    assert (status, message in err, name in err) == (1, True, True), err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["files", "listing.csv"]


def test_solo_rows_count_as_on_time_wherever_they_stand(rows, record, trained, tmp_path):
    rows += [["solo", "a", "", "files/a2.safetensors"], ["Solo 2", "b", 300, "files/b3.pt"]]
    status, out, _ = record(rows)
    made = Run(tmp_path / "made")
    assert (status, made.solos) == (0, {"a": (Solo(4, 0, False),), "b": (Solo(2, 0, False),)})
    torch.testing.assert_close(made.solo_model("a"), trained.rounds[1][0]["a"])
    assert ("No solo run: c, d." in out, "The run can be replayed" in out) == (True, True)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([["solo", "e", "", "files/b3.pt"]], "'e' takes part in no round"),
        ([["solo", "A", "", "files/b3.pt"]], "is 'A' the same as 'a'"),
        ([["solo 0", "a", "", "files/b3.pt"]], "count from 1"),
        ([["solo", "a", "", ""]], "the cell is empty"),
        ([["solo", "a", "", "files/b3.pt"], ["solo 4", "a", "", "files/b2.pt"]], "already has a solo model"),
        ([["solo", "a", "", "files/b3.pt"], ["solo", "b", "", "files/b3.pt"]], "already listed"),
        ([[4, "e", 10, ""]], "other clients have files in round 4"),
        ([[5, "a", 10, ""]], "without the files of its clients"),
    ],
)
def test_a_bad_solo_row_or_a_missing_file_is_refused(rows, record, more, message):
    status, _, err = record(rows + more)
    assert (status, message in err) == (1, True), err


def test_clients_with_a_weight_and_no_file(rows, record, trained, tmp_path):
    status, out, _ = record([[*row[:3], ""] if row[0] == 3 and row[2] else row for row in rows])
    made = Run(tmp_path / "made")
    assert (status, made.rounds[2].has_models, made.rounds[2].weights) == (0, False, trained.rounds[2][1])
    assert "cannot be replayed: round 3 lacks the clients' models" in out
    assert "in 1 of 4 rounds. Each of the rest is its round's weighted mean" in out


def test_any_other_server_is_not_called_checked(rows, record):
    rows[6][2] *= 2
    status, out, _ = record(rows, "--server", "other")
    assert (status, "follows no known rule" in out, "Every aggregate" in out) == (0, True, False)
