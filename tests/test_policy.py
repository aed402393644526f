import json

import pytest
from torch.utils.data import DataLoader, TensorDataset

import fedworth
from fedworth import FedworthError, Policy
from fedworth.estimators import ESTIMATORS, Tmc
from fedworth.games import GAMES
from fedworth.policy.terms import CHOICES, DEFAULT_SETTINGS
from fedworth.scoring.metrics import METRICS
from tests import federations
from tests.federations import TEST


def load(tmp_path, text):
    (tmp_path / "policy.toml").write_bytes(text.encode())
    return Policy.load(tmp_path / "policy.toml")


def recorded_under(policy, trained, path):
    with fedworth.Recorder(path, trained.initial, policy=policy.sha256) as recorder:
        for round_ in trained.rounds:
            recorder.add_round(*round_)
    return path


def held_out():
    return TEST


def hit_rate(outputs, labels):
    return (outputs.argmax(1) == labels).double().mean()


def test_a_policy_knows_every_game_estimator_and_metric():
    assert set(CHOICES["game"].split()) == {"auto", *GAMES}
    assert set(CHOICES["estimator"].split()) == {"auto", *ESTIMATORS}
    assert set(CHOICES["metric"].split()) == set(METRICS)
    assert vars(Tmc()) == DEFAULT_SETTINGS


def test_the_hash_follows_the_terms_and_not_their_spelling(tmp_path):
    policy = Policy(metric="log-loss", floor="500.00", cap="40%", currency="EUR", precision=0.02)
    typed = (
        '\ufeffCap = "40.0 %" # ours\r\nfloor = 500\r\nMetric = "Log Loss"\r\ncurrency = "eur"\r\n'
        "equal-part = 0\r\nprecision = 0.020\r\n[Roster]\r\n"
    )
    assert load(tmp_path, typed).sha256 == policy.sha256 != Policy(cap="41%").sha256
    # The SHA-256 of {"cap":"40%"}. Runs hold these hashes, so they may never change.
    assert Policy(cap="40%").sha256 == "28f7e42ad41ec898abcfb2375c43e99c390f549191cfdf7b0216584875aa219d"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flor = 5", "Did you mean `floor`"),
        ('game = "repaly"', "no `game` 'repaly'"),
        ("cap = 0.4", 'ambiguous. Write "40%"'),
        ("floor = 1.000", "ambiguous"),
        ('floor = "1,000"', "thousands separators"),
        ('floor = "0.5"\ncurrency = "JPY"', "steps of 1"),
        ("floor = -5", "positive amount"),
        ("equal_part = 20", "must be a percentage"),
        ('cap = "120%"', "must be a percentage"),
        ('floor = "30%"\ncap = "20%"', "floor of 30% is above the cap of 20%"),
        ("max_noise = 0.1", "must be a percentage"),
        ("settings = { tolerence = 0.1 }", "is not a setting"),
        ("seed = true", "`seed` cannot be True"),
        ("seed = 1\nSEED = 2", "set twice"),
        ('test_set = "test.csv"', "must be the hash"),
        ('[roster]\ncap = "40%"', "Move it above"),
        ('[roster]\nNorth = ["a", "b"]', '"client id" = "payee"'),
        ('[rulings]\na = "maybe"', "no ruling 'maybe'"),
        ("# nothing", "holds no terms"),
        ("cap = 40%", "line 1"),
        ("self = 1", "not one of a policy's terms"),
    ],
)
def test_a_slip_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(FedworthError, match=message):
        load(tmp_path, text)


def test_a_payee_is_one_player(trained, run):
    alone = fedworth.value(run, trained.model, TEST)
    policy = Policy(roster={"a": "Z", "c": "Z", "b": "d", "absent": "Y"})
    result = fedworth.value(run, trained.model, TEST, policy=policy)
    bits = {"Z": 0b0101, "d": 0b1010}
    expected = federations.shapley_by_permutations(
        lambda members: alone.utilities[f"{sum(bits[member] for member in members):x}"], list(bits)
    )
    assert result.values == pytest.approx(expected)
    assert result.sizes["Z"] == alone.sizes["a"] + alone.sizes["c"]
    assert result.notes[0].endswith("earn nothing: absent.")
    assert fedworth.verify(result, pot=10, run=run, model=trained.model, test=TEST).payout.amounts.keys() == {
        "Z",
        "d",
    }
    with pytest.raises(FedworthError, match="its roster pays 'Z' for 'a'"):
        fedworth.pay(alone, 10, policy)


def test_a_policy_sets_the_valuation_and_nothing_overrides_it(trained, run):
    policy = Policy(game="or", metric="log-loss", seed=3, estimator="tmc")
    result = fedworth.value(run, trained.model, TEST, policy=policy)
    assert (result.game, result.metric, result.seed, result.estimator) == ("or", "log-loss", 3, "tmc")
    for term in ({"game": "replay"}, {"seed": 0}, {"metric": hit_rate}):
        with pytest.raises(FedworthError, match=f"The policy's {next(iter(term))} is"):
            fedworth.value(run, trained.model, TEST, policy=policy, **term)
    with pytest.raises(FedworthError, match="its game is replay, and the result's is or"):
        fedworth.pay(result, 10, Policy(game="replay"))


def test_a_policy_names_a_function_but_never_runs_it(trained, run):
    policy = Policy(metric="metrics.py:hit_rate")
    with pytest.raises(FedworthError, match="Pass it as `metric`"):
        fedworth.value(run, trained.model, TEST, policy=policy)
    result = fedworth.value(run, trained.model, TEST, policy=policy, metric=hit_rate)
    assert sum(fedworth.pay(result, 10).amounts.values()) == 10


def test_the_test_set_is_held_to_its_hash(cli, trained, run, tmp_path):
    file = tmp_path / "policy.toml"
    written = json.loads(cli("policy", file, "--test", "tests.test_policy:held_out", "--json")[1])
    assert "already exists" in cli("policy", file)[2]
    for same in (DataLoader(TensorDataset(*TEST), batch_size=7), (TEST[0].double().numpy(), TEST[1].int())):
        assert fedworth.value(run, trained.model, same, policy=file).test_sha256 == written["test_set"]
    for other in ((TEST[0], TEST[1].roll(1)), (TEST[0] * 2, TEST[1]), (TEST[0][1:], TEST[1][1:])):
        with pytest.raises(FedworthError, match="not the agreed test set"):
            fedworth.value(run, trained.model, other, policy=file)


def test_another_policy_than_the_agreed_one_is_announced_everywhere(cli, trained, tmp_path, caplog):
    agreed = Policy(cap="60%")
    run = recorded_under(agreed, trained, tmp_path / "run")
    result = fedworth.value(run, trained.model, TEST, policy=agreed)
    assert result.policy_warning is fedworth.pay(result, 10).policy_warning is None
    assert "Rulings" in fedworth.pay(result, 10, Policy(cap="60%", rulings={"a": "exclude"})).policy_warning
    assert "NOT THE AGREED" in fedworth.pay(result, 10, Policy(cap="50%")).policy_warning

    fedworth.value(run, trained.model, TEST).save(saved := tmp_path / "result.json")
    for said in (
        caplog.text,
        cli("pay", saved, "--pot", 10)[1],
        cli("verify", saved)[1],
        cli("report", saved, "--pot", 10, "--out", tmp_path)[1],
        (tmp_path / "report.html").read_text("utf-8"),
        (tmp_path / "statements/1-a.html").read_text("utf-8"),
    ):
        assert "NOT THE AGREED POLICY" in said
