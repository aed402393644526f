"""Values from predictions alone, in Python and from a table."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.metrics import f1_score, roc_auc_score

import fedworth
from fedworth import FedworthError, Policy, value_predictions

ROWS = 300
WEIGHTS = {"alice": 500, "bob": 300, "site 3": 100}
OPTION = "alice=500, bob=300, site 3=100"
NOISE = {"alice": 1.0, "bob": 1.6, "site 3": 2.5, "together": 0.7}
ANIMALS = np.array(["cat", "dog", "eel"])


def noisy(truth):
    random = np.random.default_rng(0)
    return {name: truth + noise * random.normal(size=truth.shape) for name, noise in NOISE.items()}


def apart(outputs, labels, convert=lambda each: each):
    alone = {name: convert(each) for name, each in outputs.items()}
    return alone, alone.pop("together"), labels


def binary(convert=expit):
    labels = np.arange(ROWS) % 3 // 2
    return apart(noisy(2.0 * labels - 1), labels, convert)


def three(convert=lambda each: softmax(each, 1)):
    labels = np.arange(ROWS) % 4 % 3
    return apart(noisy(2 * np.eye(3)[labels]), labels, convert)


def numbers():
    labels = np.linspace(-4, 4, ROWS)
    return apart(noisy(labels), labels)


def table(alone, together, labels):
    columns = {"label": labels}
    for name, each in ({"together": together} | alone).items():
        by_class = each.ndim > 1 and {f"{name}:{c}": each[:, i] for i, c in enumerate(ANIMALS)}
        columns |= by_class or {name: each}
    return pd.DataFrame(columns)


def test_utilities_follow_the_blend_worked_out_by_hand():
    alone, together, labels = binary()
    result = value_predictions(alone, together, labels, weights=WEIGHTS, metric="auroc")
    own = {name: roc_auc_score(labels, each) for name, each in alone.items()}
    everyone = roc_auc_score(labels, together)
    assert (result.nobody, result.everyone, result.initial) == (0.5, pytest.approx(everyone), None)
    assert result.alone == pytest.approx(own)
    for pair in combinations(WEIGHTS, 2):
        shares = {name: WEIGHTS[name] / sum(map(WEIGHTS.get, pair)) for name in pair}
        dominance = {name: (shares[name] - WEIGHTS[name] / 900) / (1 - WEIGHTS[name] / 900) for name in pair}
        of_scores = everyone + sum(dominance[name] * (own[name] - everyone) for name in pair)
        of_outputs = roc_auc_score(labels, sum(shares[name] * alone[name] for name in pair))
        mask = sum(1 << list(WEIGHTS).index(name) for name in pair)
        assert result.utilities[f"{mask:x}"] == pytest.approx(max(of_scores, of_outputs))
    assert not result.signs


def test_a_recorded_run_and_its_predictions_give_the_same_values(tmp_path):
    random = np.random.default_rng(1)
    inputs, truth = random.normal(size=(ROWS, 5)), random.normal(size=5)
    labels, models = (inputs @ truth > 0).astype(int), noisy(truth)
    with fedworth.Recorder(tmp_path, {"w": np.zeros(5)}, server="other") as recorder:
        for name in WEIGHTS:
            recorder.add_solo(name, {"w": models[name]}, rounds=1)
        recorder.add_round(None, WEIGHTS, {"w": models["together"]})
    run = fedworth.value(tmp_path, lambda weights, x: x @ weights["w"], (inputs, labels), metric="log-loss")
    found = value_predictions(*apart(models, labels, inputs.__matmul__), weights=WEIGHTS, metric="log-loss")
    assert found.values == pytest.approx(run.values, abs=1e-6)
    for ours, theirs in zip(found.intervals.values(), run.intervals.values(), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_every_form_of_probabilities_gives_the_same_values():
    def values(*given, **more):
        return value_predictions(*given, **{"weights": WEIGHTS, "metric": "brier"} | more).values

    alone, together, labels = binary()
    due = pytest.approx(values(alone, together, labels), abs=1e-6)
    both, words = np.c_[1 - together, together], np.array(["well", "ill"])[labels]
    assert values(*binary(lambda each: each)) == due
    assert values(*binary(lambda each: np.c_[each, 2 * each])) == due
    assert values(pd.DataFrame(alone), both, pd.Series(labels + 1), weights=pd.Series(WEIGHTS)) == due
    assert values(dict(reversed(alone.items())), list(together), labels == 1, weights=[100, 300, 500]) == due
    assert values(alone, pd.DataFrame({True: together, False: 1 - together}), labels == 1) == due
    assert values(alone, together, words, classes=["well", "ill"]) == due
    assert values(alone, together, np.array(["no", "yes"])[labels].tolist()) == due
    with pytest.raises(FedworthError, match="does not bear out"):
        values(alone, together, words)

    alone, together, labels = three()
    due = values(alone, together, labels)
    frames = {name: pd.DataFrame(each, columns=ANIMALS).iloc[:, ::-1] for name, each in alone.items()}
    joint = pd.DataFrame(together, columns=ANIMALS).iloc[:, [1, 2, 0]]
    assert values(frames, joint, ANIMALS[labels]) == pytest.approx(due, abs=1e-6)
    assert values(*three(lambda each: softmax(each, 1).round(2))) == pytest.approx(due, abs=1e-3)


@pytest.mark.parametrize("names", [np.arange(3), np.array([1.0, 2, 5]), ANIMALS])
@pytest.mark.parametrize("count", [2, 3])
def test_plain_classes_vote(names, count):
    alone, together, labels = three(lambda each: names[each.argmax(1) % count])
    labels = names[labels % count]
    result = value_predictions(alone, together, labels, weights=WEIGHTS)
    assert result.alone == pytest.approx({name: np.mean(each == labels) for name, each in alone.items()})
    assert result.everyone == pytest.approx(np.mean(together == labels))
    assert result.nobody == pytest.approx(np.mean(labels == names[0]))


def test_a_misspelt_label_is_no_class():
    alone, together, labels = three(lambda each: ANIMALS[each.argmax(1)])
    with pytest.raises(FedworthError, match="'Cat' and 'cat' one class"):
        value_predictions(alone, together, ["Cat", *ANIMALS[labels[1:]]], weights=WEIGHTS)


def test_a_near_certain_mistake_keeps_its_loss():
    result = value_predictions({"a": [0.5, 1 - 1e-10]}, [0.5, 1 - 1e-10], [1, 0], [1], metric="log-loss")
    assert result.everyone == pytest.approx((np.log(0.5) + np.log(1e-10)) / 2)


def test_metrics_of_ones_own_and_baselines():
    alone, together, labels = binary()
    result = value_predictions(alone, together, labels, weights=WEIGHTS, metric=f1_score, baseline=0.1)
    assert (result.nobody, result.everyone) == pytest.approx((0.1, f1_score(labels, together > 0.5)))
    assert fedworth.verify(result, predictions=(alone, together, labels), metric=f1_score).rescored
    with pytest.raises(FedworthError, match="no initial model"):
        value_predictions(alone, together, labels, weights=WEIGHTS, baseline="initial")


def test_a_policy_gives_the_terms_and_the_roster():
    policy = Policy(metric="r2", roster={"bob": "alice"})
    result = value_predictions(*numbers(), weights=WEIGHTS, policy=policy)
    assert (result.metric, result.sizes) == ("r2", {"alice": 800, "site 3": 100})
    assert fedworth.verify(result, predictions=numbers(), pot=100).largest_difference < 1e-9
    for terms, message in [({"game": "replay"}, "game"), ({"test_set": "0" * 64}, "agreed labels")]:
        with pytest.raises(FedworthError, match=message):
            value_predictions(*binary(), weights=WEIGHTS, policy=Policy(**terms))


def test_a_member_earns_nothing_without_weight_or_with_a_constant():
    alone, together, labels = binary()
    result = value_predictions(alone, together, labels, weights=WEIGHTS | {"bob": 0}, metric="auroc")
    assert result.values["bob"] == pytest.approx(0, abs=1e-12)
    flat = alone | {"bob": np.full(ROWS, 0.5)}
    assert value_predictions(flat, together, labels, weights=WEIGHTS, metric="auroc").values["bob"] < 0


def test_copied_predictions_get_a_sign():
    alone, together, labels = binary()
    result = value_predictions(alone | {"bob": together.round(4)}, together, labels, weights=WEIGHTS)
    with pytest.raises(FedworthError, match="bob gave the joint model's predictions"):
        fedworth.pay(result, 100)
    result = value_predictions(alone | {"bob": alone["alice"]}, together, labels, weights=WEIGHTS)
    assert [(s.client, s.kind, s.other) for s in result.signs] == [
        ("alice", "copy", "bob"),
        ("bob", "copy", "alice"),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p[1:], "300 labels, but 299 predictions of the member 'bob'"),
        (lambda p: np.where(np.arange(ROWS) == 7, np.nan, p), "missing.* the member 'bob', at position 7"),
        (lambda p: [*p[1:], None], "missing.* the member 'bob', at position 299"),
        (lambda p: np.ma.masked_array(p, np.arange(ROWS) == 2), "missing.* the member 'bob', at position 2"),
        (lambda p: None, "Cannot read .* the member 'bob'"),
        (logit, "from the member 'bob', while the member 'alice' gives probabilities"),
        (lambda p: 100 * p, "from the member 'bob', while"),
        (lambda p: np.c_[p, p], "probabilities of the member 'bob' at position 0 sum to"),
        (lambda p: np.c_[p, p, p], r"the member 'bob' have the shape \[300, 3\]"),
        (lambda p: ["maybe"] * ROWS, "the member 'bob' has the label 'maybe'"),
        (lambda p: pd.Series(p)[::-1], "one order for the member 'bob'"),
    ],
)
def test_bad_predictions_are_refused_by_name(change, message):
    alone, together, labels = binary()
    with pytest.raises(FedworthError, match=message):
        value_predictions(alone | {"bob": change(alone["bob"])}, together, pd.Series(labels), weights=WEIGHTS)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "no weight for 'alice', 'bob', 'site 3'"),
        ({"alice": 1, "site 3": 1}, "no weight for 'bob'"),
        ([1, 2], "no weight for 'site 3'"),
        (WEIGHTS | {"carol": 1}, "weight for 'carol', but no predictions"),
        (WEIGHTS | {"bob": np.nan}, "weight of 'bob'"),
        (WEIGHTS | {"bob": -1}, "weight of 'bob'"),
        (dict.fromkeys(WEIGHTS, 0), "Every weight is 0"),
    ],
)
def test_bad_weights_are_refused_by_name(weights, message):
    with pytest.raises(FedworthError, match=message):
        value_predictions(*binary(), weights=weights)


def test_regression_and_percentages_are_not_taken_for_classes_or_logits():
    alone, together, labels = numbers()
    for given in (numbers(), (alone, together, labels.round()), binary(lambda each: 100 * expit(each))):
        with pytest.raises(FedworthError, match="such as r2"):
            value_predictions(*given, weights=WEIGHTS)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("kind", ["binary", "numbers", "columns", "plain"])
def test_a_table_gives_the_result_of_its_arrays(cli, tmp_path, suffix, kind):
    plain = three(lambda each: ANIMALS[each.argmax(1)])
    alone, together, labels = {"binary": binary(), "numbers": numbers(), "columns": three()}.get(kind, plain)
    labels = ANIMALS[labels] if kind in ("columns", "plain") else labels
    metric, path = "r2" if kind == "numbers" else "accuracy", tmp_path / f"table{suffix}"
    frame = table(alone, together, labels).rename_axis("id")
    {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[suffix](path)
    status, out, error = cli("value-predictions", path, "--weights", OPTION, "--metric", metric, "--json")
    assert status == 0, error
    due = value_predictions(alone, together, labels, weights=WEIGHTS, metric=metric)
    assert json.loads(out)["values"] == pytest.approx(due.values)
    assert (json.loads(out)["run"], json.loads(out)["test_sha256"]) == (due.run, due.test_sha256)


def test_from_a_table_to_verified_statements(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = (
        table(*binary()).rename(columns={"label": "ill", "together": "all of us"}).assign(age=40, notes="x")
    )
    frame.to_csv("table.csv", sep=";", decimal=",", index=False)
    pd.DataFrame({"Member": list(WEIGHTS), "Rows": WEIGHTS.values()}).to_csv("weights.csv")
    columns = ["--label", "ill", "--together", "all of us", "--ignore", "age"]
    assert (
        cli("value-predictions", "table.csv", "--weights", "weights.csv", *columns, "--out", "r.json")[0] == 0
    )
    assert cli("report", "r.json", "--pot", 1000, "--out", "report")[0] == 0
    assert "Turnout" not in (tmp_path / "report/report.html").read_text("utf-8")
    status, out, error = cli("verify", "r.json", "report/statements", "--predictions", "table.csv", *columns)
    assert status == 0, error
    assert "rescored from the predictions" in out
    assert out.count("the statement of") == 3

    frame.loc[5, "bob"] = 0.5
    frame.to_csv("table.csv", index=False)
    assert "fingerprint" in cli("verify", "r.json", "--predictions", "table.csv", *columns)[2]


def test_rescoring_finds_a_result_made_from_other_predictions():
    alone, together, labels = binary()
    honest = value_predictions(alone, together, labels, weights=WEIGHTS)
    forged = value_predictions(alone | {"bob": expit(logit(together) / 2)}, together, labels, weights=WEIGHTS)
    with pytest.raises(FedworthError, match="'bob'"):
        fedworth.verify(forged.model_copy(update={"run": honest.run}), predictions=(alone, together, labels))


@pytest.mark.parametrize(
    ("change", "weights", "message"),
    [
        (lambda t: t.assign(bob=t.bob.drop(4)), OPTION, "row 6, column 'bob': the cell is empty"),
        (lambda t: t.assign(bob=t.bob[:-2]), OPTION, "row 300, column 'bob': the cell is empty"),
        (lambda t: t, "alice=1,site 3=2", "column 'bob', of no member that has a weight"),
        (lambda t: t, "alice=1,bob=,site 3=2", "give 'bob' exactly one number"),
        (lambda t: t, "alice=1,200,bob=1,site 3=2", "without separators"),
        (lambda t: t.drop(columns="bob"), OPTION, "no column for the member 'bob'"),
        (lambda t: t.drop(columns="together"), OPTION, "--together"),
    ],
)
def test_a_bad_table_is_refused_by_name(cli, tmp_path, change, weights, message):
    change(table(*binary())).to_csv(tmp_path / "table.csv", index=False)
    status, _, error = cli("value-predictions", tmp_path / "table.csv", "--weights", weights)
    assert status == 1
    assert message in error
