import json
import re
import shlex
import shutil
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedworth
from fedworth import FedworthError, Payout, Policy, pay
from tests import federations
from tests.federations import TEST
from tests.test_stored import STORED

EUR = Policy(currency="EUR")


@pytest.fixture
def quarters(trained, run):
    return [fedworth.value(run, trained.model, TEST, rounds=rounds, policy=EUR) for rounds in (1, 2, 4)]


def test_the_largest_shortfalls_are_filled_first_and_nothing_is_taken_back():
    first = pay({"a": 8, "b": 2, "c": 0}, 100)
    second = pay({"a": 1, "b": 2, "c": 2}, 50, earlier=[first])
    assert second.due == {"a": 30, "b": 60, "c": 60}
    assert second.amounts == {"a": 0, "b": 15, "c": 35}
    assert second.balance == {"a": -50, "b": 25, "c": 25}
    assert "Nothing is taken back" in second.remarks["a"]
    third = pay({"a": 1, "b": 2, "c": 2}, 350, earlier=[second])
    assert third.paid_so_far == third.due == {"a": 100, "b": 200, "c": 200}
    assert third == pay({"a": 1, "b": 2, "c": 2}, 350, earlier=[second, first])


@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 10**6)), max_size=4
    )
)
def test_each_instalment_pays_its_pot_and_nobody_beyond_its_due(quarters):
    earlier = []
    for values, cents in quarters:
        payout = pay(dict(enumerate(values)), Decimal(cents) / 100, earlier=earlier)
        assert sum(payout.amounts.values()) == payout.pot
        assert payout.due == pay(dict(enumerate(values)), payout.total).amounts
        paid = [payout.balance[member] for member, amount in payout.amounts.items() if amount]
        assert min(payout.amounts.values()) >= 0
        assert min(paid) >= max(0, max(payout.balance.values()) - Decimal("0.01"))
        earlier.append(payout)


def test_the_first_rounds_are_valued_as_a_run_that_ended_there(trained, quarters, tmp_path):
    short = federations.Trained(trained.model, trained.initial, trained.rounds[:2]).record(tmp_path / "short")
    assert fedworth.value(short, trained.model, TEST, policy=EUR) == quarters[1]
    with pytest.raises(FedworthError, match="holds 2 rounds so far, not 3"):
        fedworth.value(short, trained.model, TEST, rounds=3)


def test_a_lock_counts_only_while_its_process_lives(run):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    command = [sys.executable, "-uc", hold, run / ".recording"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as recorder:
        recorder.stdout.readline()
        assert fedworth.Run(run).is_being_recorded
        recorder.kill()
    assert (run / ".recording").exists()
    assert not fedworth.Run(run).is_being_recorded


def test_a_recorder_that_nobody_will_close_does_not_stop_its_own_process(trained, tmp_path):
    with fedworth.Recorder(tmp_path / "run", trained.initial) as recorder:
        assert fedworth.Run(recorder.path).is_being_recorded
        recorder.expect_no_close()
        assert not fedworth.Run(recorder.path).is_being_recorded
    with fedworth.Recorder(recorder.path, trained.initial, resume=True):
        assert fedworth.Run(recorder.path).is_being_recorded


def test_a_quarter_without_progress_still_pays(quarters):
    first = pay(quarters[0], 100)
    again = pay(quarters[0], 100, earlier=first)
    assert again.paid_so_far == pay(quarters[0], 200).amounts
    assert all(low <= again.amounts[member] <= high for member, (low, high) in again.ranges.items())


def test_run_currency_and_policy_must_match_rulings_aside(quarters, tmp_path):
    first = pay(quarters[1], 100)
    other = federations.train(federations.perceptron(seed=1))
    elsewhere = fedworth.value(other.record(tmp_path / "other"), other.model, TEST, policy=EUR)
    for result, policy, earlier, message in [
        (elsewhere, None, [first], "of another run"),
        (quarters[2].values, EUR, [first], "of another run"),
        (quarters[0], None, [first], "already covers 2 rounds"),
        (quarters[2], Policy(currency="USD"), [first], "in USD .* was in EUR"),
        (quarters[2], Policy(currency="EUR", cap="50%"), [first], "its `cap` is 100%, not 50%"),
        (quarters[2], None, [first, first], "listed twice"),
        (quarters[2], None, [quarters[0]], "payouts, not results"),
    ]:
        with pytest.raises(FedworthError, match=message):
            pay(result, 100, policy, earlier=earlier)
    ruled = pay(quarters[2], 100, Policy(currency="EUR", rulings={"a": "exclude"}), earlier=[first])
    assert (ruled.amounts["a"], ruled.balance["a"]) == (0, -first.amounts["a"])
    assert "excluded it, and this one does not" in pay(quarters[2], 100, earlier=[ruled]).remarks["a"]


def test_a_payout_from_a_result_of_the_first_format_can_be_continued():
    old = fedworth.Result.load(STORED / "result.json")
    new = fedworth.value(STORED / "run", policy=old.policy)
    assert pay(new, 100, earlier=[pay(old, 100)]).total == 200


def test_a_chain_is_paid_reported_and_verified_from_files(cli, quarters, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    payout, earlier = None, []
    for number, result in enumerate(quarters):
        result.save("result.json", overwrite=True)
        status, out, _ = cli("pay", "result.json", "--pot", 1000, *earlier, "--out", f"q{number}.json")
        payout, earlier = pay(result, 1000, earlier=payout or ()), ["--earlier", f"q{number}.json"]
        assert (status, Payout.load(earlier[1]).chain) == (0, payout.chain)
    assert "Instalment 3. The pots so far come to 3,000.00." in out
    assert cli("report", "q2.json")[0] == 0
    shutil.copy("report/statements/1-a.html", "report")
    page = (tmp_path / "report/1-a.html").read_text("utf-8")
    assert f"1,000.00, after round 2</th><td>{payout.earlier[1].amounts['a']}<" in page
    assert "Give the saved payout" in cli("verify", "result.json", "report/1-a.html")[2]
    assert cli("verify", "result.json", "report/1-a.html", "--earlier", "q1.json")[0] == 0
    monkeypatch.chdir("report")
    status, out, _ = cli(*shlex.split(re.search("fedworth (verify [^<]*)", page)[1]))
    assert (status, "all 3 instalments follow" in out) == (0, True)
    assert fedworth.verify("payout.json", run=run, model=federations.perceptron(), test=TEST).rescored


def swap_amounts(instalments):
    a, b = instalments[0]["lines"][:2]
    a["amount"], b["amount"] = b["amount"], a["amount"]


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (swap_amounts, "Instalment 1 of the payout was altered: the amount of 'a'"),
        (lambda saved: saved.pop(0), "the due of 'a'|the amount of 'a'"),
        (lambda saved: saved.reverse(), "Instalment 1 of the payout was altered"),
        (lambda saved: saved[0]["lines"][0].update(amount="0"), "do not sum to its pot"),
        (lambda saved: saved[0]["result"]["members"][0].update(value=1), "Instalment 1 .* the value of 'a'"),
        (lambda saved: saved[0]["result"]["members"][0]["by_class"].clear(), "Instalment 1 .* in class 0"),
    ],
)
def test_an_altered_chain_fails_by_name(trained, quarters, run, tmp_path, alter, message):
    saved = json.loads(pay(quarters[2], 100, earlier=[pay(quarters[0], 100)]).to_json())
    alter(saved["instalments"])
    (file := tmp_path / "payout.json").write_text(json.dumps(saved))
    with pytest.raises(FedworthError, match=message):
        fedworth.verify(file, run=run, model=trained.model, test=TEST)
