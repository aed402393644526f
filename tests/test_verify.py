import json
import re
import subprocess
import sys

import pytest

import fedworth
from fedworth import FedworthError, Policy
from fedworth.estimators import ESTIMATORS
from fedworth.estimators.recompute import recompute
from fedworth.report import write_report
from tests import federations
from tests.federations import TEST


@pytest.fixture
def result(trained, run):
    return fedworth.value(run, trained.model, TEST, policy=Policy(currency="EUR", floor=5))


@pytest.fixture
def statement(result, tmp_path):
    write_report(fedworth.pay(result, "12345.67"), tmp_path / "out")
    return tmp_path / "out/statements/2-b.html"


@pytest.fixture
def rescore(trained, run):
    return lambda result, **changes: fedworth.verify(
        result, **{"run": run, "model": trained.model, "test": TEST} | changes
    )


def forged(result, change):
    """A result that is consistent with itself, from other utilities."""
    utilities = {name: utility + change(int(name, 16)) for name, utility in result.utilities.items()}
    again = recompute(result.model_copy(update={"utilities": utilities}))
    return result.model_copy(update={"utilities": utilities, "members": again.members})


def test_a_member_verifies_without_torch(result, statement, tmp_path):
    result.save(saved := tmp_path / "result.json")
    command = [sys.executable, "-X", "importtime", "-m", "fedworth", "verify", saved, statement]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "matplotlib"}
    assert (
        f"statement of b, for {fedworth.pay(result, '12345.67').amounts['b']:,} of 12,345.67 EUR"
        in done.stdout
    )
    assert "Not checked: the utilities" in done.stdout


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("game", ["replay", "mr"])
def test_every_honest_result_verifies(tmp_path, game, estimator):
    trained = federations.train(federations.perceptron(), "abcdefg", 2)
    run = trained.record(tmp_path / "run")
    budget = 70 if estimator == "surrogate" else None
    fedworth.value(run, trained.model, TEST, game=game, estimator=estimator, budget=budget).save(
        tmp_path / "r"
    )
    assert fedworth.verify(tmp_path / "r", run=run, model=trained.model, test=TEST).rescored


def test_each_altered_figure_on_a_statement_fails_by_name(result, statement):
    page = statement.read_text("utf-8")
    figures = re.findall(r'<bdi data-figure="([^"]*)">([^<]*)', page)
    assert {"amount", "value", "range", "result hash"} <= dict(figures).keys()
    for name, text in figures:
        statement.write_text(page.replace(f'"{name}">{text}', f'"{name}">1{text}'), "utf-8")
        with pytest.raises(FedworthError, match=f"(its|the) {name} "):
            fedworth.verify(result, statement, pot="12345.67")
    statement.write_text(page.replace('data-figure="amount"', ""), "utf-8")
    with pytest.raises(FedworthError, match="lacks its amount"):
        fedworth.verify(result, statement)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda saved: saved["members"][1].update(value=0.3), "the value of 'b' is 0.3, but"),
        (lambda saved: saved["members"][2]["share"].update(value=0.9), "the share of 'c'"),
        (lambda saved: saved["utilities"].update({"1": 0.99}), "the value of 'a'"),
        (lambda saved: saved["utilities"].pop("3"), "lacks the utility"),
        (lambda saved: saved.update(everyone=1), "the score of everyone"),
        (lambda saved: saved["members"][1].update(test_set=0), "quotes the result hash"),
        (lambda saved: saved["policy"].update(floor="6"), "quotes the result hash"),
        (lambda saved: saved["policy"].update(game="or"), "its game is or"),
    ],
)
def test_an_altered_result_fails_by_name(result, statement, tmp_path, alter, message):
    saved = json.loads(result.to_json())
    alter(saved)
    (tmp_path / "result.json").write_text(json.dumps(saved))
    with pytest.raises(FedworthError, match=message):
        fedworth.verify(tmp_path / "result.json", statement)


def test_laying_the_file_out_anew_keeps_its_hash(result, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(json.loads(result.to_json()), sort_keys=True))
    assert fedworth.verify(tmp_path / "result.json").result_sha256 == result.sha256


def test_a_statement_under_another_policy_needs_that_policy(result, tmp_path):
    policy = Policy(currency="EUR", rulings={"a": "exclude"})
    write_report(fedworth.pay(result, 100, policy), tmp_path)
    with pytest.raises(FedworthError, match="give it with --policy"):
        fedworth.verify(result, tmp_path / "statements")
    assert fedworth.verify(result, tmp_path / "statements", policy=policy).statements == tuple("abcd")


def test_forged_utilities_pass_alone_and_fail_against_the_run(result, rescore):
    blunt = forged(result, lambda members: 0.05 * (members == 0b0011))
    assert not fedworth.verify(blunt).rescored
    with pytest.raises(FedworthError, match=r"coalition \['a', 'b'\] is said to score"):
        rescore(blunt)
    with pytest.raises(FedworthError, match="lean towards 'a'"):
        rescore(forged(result, lambda members: 0.003 * (members & 1 and members != 0b1111)))
    assert rescore(forged(result, lambda members: 1 / 400 * (members == 0b0011))).largest_difference > 0


def test_rescoring_needs_the_same_run_test_set_and_method(result, rescore, tmp_path):
    with pytest.raises(FedworthError, match="not the result's test set"):
        rescore(result, test=federations.blobs(400, seed=5))
    with pytest.raises(FedworthError, match="not the result's run"):
        rescore(result, run=federations.train(federations.perceptron(), rounds=1).record(tmp_path / "other"))
    later = result.model_copy(update={"revision": result.revision + 1})
    assert fedworth.verify(later).coalitions == 16
    with pytest.raises(FedworthError, match=f"made by revision {later.revision} of the game replay"):
        rescore(later)


def test_rescoring_finds_a_deleted_warning_sign(rescore, tmp_path):
    trained = federations.train(federations.perceptron(), cheats={"d": dict})
    run = trained.record(tmp_path / "rider")
    with pytest.raises(FedworthError, match="lacks the warning sign no-update for 'd'"):
        rescore(fedworth.value(run, trained.model, TEST).model_copy(update={"signs": ()}), run=run)
