"""Test tables as people have them: other orders, ids, text labels, gaps and broken formulas."""

import json
import pickle
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedworth
from fedworth import FedworthError, Policy, Recorder
from fedworth.integrations.test_sets import read_test_set
from fedworth.sheets.examples import Examples, check_guessed_classes
from tests.federations import CLASSES, TEST

X, Y = (part.numpy() for part in TEST)
COLUMNS = [f"f{place}" for place in range(X.shape[1])]
FRAME = pd.DataFrame(X.astype(float), columns=COLUMNS)
ANIMALS = np.array(["ant", "bee", "cat", "dog", "eel", "fox"][:CLASSES])
SAVERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
}
MODEL = "--model", "tests.federations:perceptron"


@pytest.fixture
def saved(tmp_path):
    def save(table, suffix="csv"):
        path = tmp_path / f"test.{suffix}"
        path.write_text(table) if isinstance(table, str) else SAVERS[suffix](table, path)
        return path

    return save


@pytest.fixture
def expected(run, trained):
    return fedworth.value(run, trained.model, TEST).values


@pytest.fixture
def named_run(trained, tmp_path):
    with Recorder(
        tmp_path / "named", trained.initial, columns=FRAME.columns, classes=ANIMALS[::-1]
    ) as recorder:
        for round_ in trained.rounds:
            recorder.add_round(*round_)
    return tmp_path / "named"


SHUFFLED = FRAME[COLUMNS[::-1]].rename(columns=str.upper).assign(species=ANIMALS[::-1][Y], id=range(len(Y)))


@pytest.mark.parametrize("suffix", SAVERS)
def test_the_run_names_the_columns_and_classes(cli, named_run, saved, expected, suffix, tmp_path):
    test, result = ("--test", saved(SHUFFLED, suffix)), tmp_path / "result.json"
    status, out, err = cli("value", named_run, *MODEL, *test, "--json", "--out", result)
    assert (status, json.loads(out)["values"]) == (0, expected)
    assert "matched by name: F0, F1, F2" in err
    assert cli("verify", result, "--run", named_run, *MODEL, *test)[0] == 0


def test_an_option_or_the_policy_names_them(cli, run, saved, expected, tmp_path):
    names = "--columns", ",".join(COLUMNS), "--classes", ",".join(ANIMALS[::-1])
    test, policy = ("--test", saved(SHUFFLED)), tmp_path / "policy.toml"
    assert json.loads(cli("value", run, *MODEL, *test, *names, "--json")[1])["values"] == expected
    assert cli("policy", policy, *test, *names)[0] == 0
    saved(SHUFFLED[SHUFFLED.columns[::-1]])  # the same rows pass the policy's hash in any order of columns
    assert cli("policy", policy, "--check", *test)[0] == 0
    assert json.loads(cli("value", run, *MODEL, *test, "--policy", policy, "--json")[1])["values"] == expected
    assert (
        "but f1, f0 in the option"
        in cli("value", run, *MODEL, *test, "--policy", policy, "--columns", "f1,f0")[2]
    )


def test_python_matches_a_table_or_a_data_frame(named_run, run, trained, saved, expected):
    table = read_test_set(saved(SHUFFLED), "species")
    for test in (table, pickle.loads(pickle.dumps(table)), (SHUFFLED, SHUFFLED.species)):
        assert fedworth.value(named_run, trained.model, test).values == expected
    policy = Policy(columns=COLUMNS, classes=ANIMALS[::-1])
    result = fedworth.value(run, trained.model, table, policy=policy)
    assert result.values == expected
    assert fedworth.verify(result, run=run, model=trained.model, test=table).rescored
    with pytest.raises(FedworthError, match="no column 'f3'"):
        fedworth.value(named_run, trained.model, (FRAME.drop(columns="f3"), Y))


def test_a_recorder_refuses_names_that_clash_or_have_no_order(trained, tmp_path):
    for keywords, message in [
        ({"columns": ["a", "b"], "policy": Policy(columns=["b", "a"])}, "b, a in the policy"),
        ({"columns": {"a", "b"}}, "in order, not this set"),
        ({"classes": ["a", "a"]}, "'a' 2 times"),
    ]:
        with pytest.raises(FedworthError, match=message):
            Recorder(tmp_path / "run", trained.initial, **keywords)


def test_the_alphabets_order_is_taken_only_where_the_model_bears_it_out(run, trained, saved, expected):
    def values(names, rows=slice(None)):
        test = read_test_set(saved(FRAME.assign(label=names[Y])[rows]))
        return fedworth.value(run, trained.model, test).values

    assert values(ANIMALS) == expected
    for names in (ANIMALS[::-1], np.roll(ANIMALS, 1), ANIMALS[[1, 0, *range(2, CLASSES)]]):
        with pytest.raises(FedworthError, match=r"does not bear out.*--classes"):
            values(names)
    with pytest.raises(FedworthError, match=f"has {CLASSES - 1} classes, and the model {CLASSES}"):
        values(ANIMALS, Y > 0)


def test_one_logit_that_never_picks_the_rare_class_still_shows_the_order():
    rng = np.random.default_rng(0)
    rare = rng.random(2000) < 0.05
    test = Examples("t", rare, np.where(rare, "yes", "no"))
    check_guessed_classes(test, rng.normal(rare - 6.0))
    for logits in (-rng.normal(rare - 6.0), np.zeros(2000)):
        with pytest.raises(FedworthError, match="does not bear out"):
            check_guessed_classes(test, logits)


NAN = float("nan")


@pytest.mark.parametrize(
    ("text", "keywords", "inputs", "labels"),
    [
        ("x,y,z,price\n1,2,3,9", {"label": "price"}, [[1, 2, 3]], [9]),
        ("x,y,z,price\n1,2,3,9", {"columns": "z,y,x"}, [[3, 2, 1]], [9]),
        ("x,y,label\n1,2,0", {}, [[1, 2]], [0]),
        ("x,y\n1,2", {}, [[1]], [2]),
        ("Unnamed: 0,index,PatientId,case_id,a,y\n0,4,7,A-1,5,1\n1,4,8,A-1,6,0", {}, [[5], [6]], [1, 0]),
        ("shop_id,valid,y\n7,1,1\n7,2,0", {}, [[7, 1], [7, 2]], [1, 0]),
        ("id,a,note,y\n7,1,fine,1", {"columns": ["a", "id"]}, [[1, 7]], [1]),
        ("a;b;c;y\n;1,5;TRUE;False\nNA;?;false;True", {}, [[NAN, 1.5, 1], [NAN, NAN, 0]], [0, 1]),
        ("t0,t1,label\n16777217,9007199254740991,1", {}, [[2**24 + 1, 2**53 - 1]], [1]),
        ("a,y\n1,-1\n2,1", {"classes": [-1, 1]}, [[1], [2]], [0, 1]),
        ("a,y\n1,1\n2,2\n3,3+", {"classes": "3+,2,1"}, [[1], [2], [3]], [2, 1, 0]),
        ("a,y\n1,TRUE\n2,FALSE", {"classes": [True, False]}, [[1], [2]], [0, 1]),
        ("a,y\n1,1\n2,0", {"classes": ["well", "ill"]}, [[1], [2]], [1, 0]),
        (",a,y\n0,1,y\n1,2,N", {"classes": ["n", "y"]}, [[1], [2]], [1, 0]),
    ],
)
def test_what_a_table_is_read_as(saved, text, keywords, inputs, labels):
    found = read_test_set(saved(text), **keywords)
    np.testing.assert_array_equal(found[0], np.array(inputs, float))
    np.testing.assert_array_equal(found[1], labels)


@pytest.mark.parametrize("suffix", SAVERS)
def test_an_empty_input_is_nan_and_an_empty_label_is_refused(saved, suffix):
    frame = pd.DataFrame({"a": pd.array([None, 2], "Int64"), "b": [1.5, None], "y": [0, 1]})
    np.testing.assert_array_equal(read_test_set(saved(frame, suffix))[0], [[NAN, 1.5], [2, NAN]])
    with pytest.raises(FedworthError, match="column 'y': the cell is empty"):
        read_test_set(saved(frame.assign(y=[0, None]), suffix))


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("x,y,z,price\n1,2,3,9", {}, "no column that is clearly the label.*--label"),
        ("x,y,price\n1,2,9", {"columns": "x,y", "label": "y"}, "one of the model's inputs"),
        ("a,town,y\n1,Oslo,0", {}, "'town'.*holds text.*--columns"),
        ("a,y\n1,0\n2,1\n3,l", {}, "row 4, column 'y': 'l' is not"),
        ("a,y\n1,0\n#DIV/0!,1", {}, "row 3, column 'a': it shows the error #DIV/0!"),
        ("a,y\n1,cat\n2,#REF!", {}, "row 3, column 'y': it shows the error"),
        ("a,y\n1,cat\n2,cow", {"classes": "cat,dog"}, "the label 'cow'"),
        ("a,y\n1,A+\n2,A-", {"classes": "A+,B"}, "the label 'A-'"),
    ],
)
def test_a_doubtful_table_is_refused(saved, text, keywords, message):
    with pytest.raises(FedworthError, match=message):
        read_test_set(saved(text), **keywords)


def workbook(path, last_row, result=None):
    book = openpyxl.Workbook()
    for row in (["a", "y"], [1, 0], last_row):
        book.active.append(row)
    book.create_sheet("notes").append(["=1+1"])
    book.save(path)
    if result is not None:  # as a spreadsheet program or XlsxWriter would leave it
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in parts.items():
                archive.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % result, content))
    return path


@pytest.mark.parametrize(
    ("row", "result", "message"),
    [
        (["#REF!", "#REF!"], None, "it shows the error #REF!"),
        (["=A2", "=B2"], None, "its formula was saved without a result"),
        (["=A2", 1], None, "its formula was saved without a result"),
        (["=A2", 1], 0, "its formula was saved without a result"),
    ],
)
def test_a_cell_with_no_value_is_not_taken_for_an_empty_one(tmp_path, row, result, message):
    with pytest.raises(FedworthError, match=f"row 3, column 'a': {message}"):
        read_test_set(workbook(tmp_path / "t.xlsx", row, result))


def test_a_formula_with_a_result_or_on_another_tab_does_no_harm(tmp_path):
    assert read_test_set(workbook(tmp_path / "t.xlsx", ["=A2+1", 1], 2))[0].tolist() == [[1], [2]]
    assert read_test_set(workbook(tmp_path / "t.xlsx", [2, 1]))[0].tolist() == [[1], [2]]
