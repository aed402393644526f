import json
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedworth
from fedworth import FedworthError, Policy
from fedworth.estimators import ESTIMATORS, Tmc
from fedworth.estimators.recompute import recompute
from fedworth.report import write_report
from fedworth.report.statements import Statements
from fedworth.results.method_error import with_method_margins
from fedworth.scoring.test_set import TestSet
from tests import federations
from tests.federations import TEST
from tests.test_stored import STORED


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
    members = tuple(
        m.model_copy(
            update={"value": new.value, "share": m.share.model_copy(update={"value": new.share.value})}
        )
        for m, new in zip(result.members, again.members, strict=True)
    )
    return with_method_margins(result.model_copy(update={"utilities": utilities, "members": members}))


def altered(result, alter):
    saved = result.model_dump(mode="json")
    alter(saved)
    return fedworth.Result.model_validate(saved)


@pytest.mark.parametrize(
    ("honest", "dishonest"),
    [
        ('<p class="amount">', '<p class="amount">9.99 EUR</p><p hidden>'),
        ('<p class="amount">', '<p class="amount" data-shown="9.99" style="font-size:0">'),
        ("</style>", '.amount bdi { display: none } .amount::after { content: "9.99" }</style>'),
        ("</html>", "</html><div>9.99</div>"),
        ("is what is owed", "is only a guide"),
    ],
)
def test_a_statement_of_either_version_can_hide_nothing(result, statement, tmp_path, honest, dishonest):
    for saved, file in [(result, statement), (STORED / "result.json", STORED / "statements/1-client-1.html")]:
        page = file.read_text("utf-8")
        (copy := tmp_path / "copy.html").write_bytes(page.replace("\n", "\r\n").encode("utf-8-sig"))
        assert fedworth.verify(saved, copy).statements
        copy.write_text(page.replace(honest, dishonest), "utf-8")
        with pytest.raises(FedworthError, match=r"does not match the result: its line \d+ has"):
            fedworth.verify(saved, copy)


def test_a_new_result_has_no_statement_of_the_first_version(result, statement):
    statement.write_text(Statements(fedworth.pay(result, 100)).first_version("b"), "utf-8")
    with pytest.raises(FedworthError, match=r"form of release 0\.2\.0"):
        fedworth.verify(result, statement)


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
    with pytest.raises(FedworthError, match="lean most towards 'a'"):
        rescore(forged(result, lambda members: 0.003 * (members & 1 and members != 0b1111)))
    assert rescore(forged(result, lambda members: 1 / 400 * (members == 0b0011))).largest_difference > 0


def test_rescoring_needs_the_same_run_test_set_and_method(result, rescore, tmp_path):
    with pytest.raises(FedworthError, match="not the agreed test set"):
        rescore(result, test=federations.blobs(400, seed=5))
    with pytest.raises(FedworthError, match="not the result's run"):
        rescore(result, run=federations.train(federations.perceptron(), rounds=1).record(tmp_path / "other"))
    later = result.model_copy(update={"revision": result.revision + 1})
    assert fedworth.verify(later).coalitions == 16
    with pytest.raises(FedworthError, match=f"made by revision {later.revision} of the game replay"):
        rescore(later)


def test_a_nudge_is_measured_against_the_gain_and_not_the_score(tmp_path):
    model = federations.perceptron()
    model.load_state_dict(federations.train(model, rounds=8).rounds[-1][2])
    run = federations.train(model, rounds=2).record(tmp_path / "run")
    result = fedworth.value(run, model, TEST, metric="log-loss")
    gain = result.everyone - result.nobody
    assert gain < abs(result.everyone) / 4
    nudged = forged(result, lambda members: 0.005 * gain * (members & 1 and members != 0b1111))
    with pytest.raises(FedworthError, match=r"move 0\.[2-4]\d% of a pot, and lean most towards 'a'"):
        fedworth.verify(nudged, run=run, model=model, test=TEST)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda saved: saved["members"][1].update(test_set=0), "test set's margin of 'b' is 0,"),
        (lambda saved: saved["members"][1]["share"].update(test_set=0), "margin of the share of 'b' is 0,"),
        (lambda saved: saved["members"][1]["share"].update(method=0), "method's margin of the share of 'b'"),
        (lambda saved: saved["members"][0]["by_class"].update({"2": 0.5}), "'a' in class 2 is 0.5"),
        (
            lambda saved: saved["members"][0].update(by_site={"x": 1}),
            "'a' in site x is 1, but",
        ),
        (lambda saved: saved.update(higher_is_better=False), "higher is better"),
        (lambda saved: saved.update(initial=0.01), "initial model's score"),
        (lambda saved: saved.update(notes=[]), "lacks the note: The ranges are wide"),
        (lambda saved: saved.update(pot_noise=None), "sampling noise"),
        (lambda saved: saved.update(baseline=None), "names no baseline"),
        (lambda saved: saved.update(lineage=[]), "history of rounds"),
    ],
)
def test_an_invented_figure_fails_against_the_run(result, rescore, alter, message):
    with pytest.raises(FedworthError, match=message):
        rescore(altered(result, alter))


@pytest.mark.parametrize("choice", [{"budget": 120}, {"precision": 0.002}])
def test_the_seed_must_draw_the_sample(choice):
    result = fedworth.shapley(lambda members: (members @ range(1, 11)) ** 0.3, 10, "surrogate", **choice)
    assert fedworth.verify(result).coalitions == result.evaluations < 1024
    unwelcome = next(name for name in result.utilities if int(name, 16).bit_count() == 3)
    spare = next(f"{bits:x}" for bits in range(1024) if f"{bits:x}" not in result.utilities)
    for alter, message in [
        (lambda saved: saved["utilities"].pop(unwelcome), "lacks the utility of a coalition"),
        (lambda saved: saved["utilities"].update({spare: 1}), "coalitions that its estimator does not draw"),
        (lambda saved: saved.update(seed=1), "from the seed 1"),
        (lambda saved: saved.update(pot_noise=0), "the sampling noise is 0"),
    ]:
        with pytest.raises(FedworthError, match=message):
            fedworth.verify(altered(result, alter))


@pytest.mark.parametrize(
    ("terms", "choice", "line"),
    [
        ({}, {"budget": 16}, "budget = 16"),
        ({}, {"precision": 0.5}, "precision = 0.5"),
        ({}, {"seed": 3}, "seed = 3"),
        ({}, {"game": "or"}, 'game = "or"'),
        ({}, {"baseline": "initial"}, 'baseline = "initial"'),
        ({}, {"estimator": "surrogate"}, 'estimator = "surrogate"'),
        ({"estimator": "tmc"}, {"estimator": Tmc(tolerance=0.9)}, "settings = { tolerance = 0.9 }"),
    ],
)
def test_what_a_policy_leaves_out_means_the_default(trained, run, tmp_path, terms, choice, line):
    policy = Policy(currency="EUR", max_noise="100%", **terms)
    free = fedworth.value(run, trained.model, TEST, **choice)
    for attempt in (
        lambda: fedworth.value(run, trained.model, TEST, policy=policy, **choice),
        lambda: fedworth.pay(free, 10, policy),
        lambda: fedworth.verify(free.model_copy(update={"policy": policy})),
    ):
        with pytest.raises(FedworthError, match=re.escape(f"does not say {line},")):
            attempt()
    (file := tmp_path / "policy.toml").write_text(f"{line}\n" + 'estimator = "tmc"' * bool(terms))
    assert fedworth.value(run, trained.model, TEST, policy=file).values == free.values


def test_a_hidden_choice_of_estimator_shows_against_the_run(trained, run, rescore):
    chosen = fedworth.value(run, trained.model, TEST, estimator="surrogate")
    with pytest.raises(FedworthError, match="not automatic"):
        rescore(chosen.model_copy(update={"not_automatic": ()}))


def test_noisy_values_are_paid_only_if_the_policy_accepts_that():
    result = fedworth.shapley(lambda members: (members @ range(1, 11)) ** 0.3, 10, "tmc", budget=60)
    with pytest.raises(FedworthError, match=r'at most 5\.0% is accepted.*max_noise = "\d+%"'):
        fedworth.pay(result, 100)
    assert sum(fedworth.pay(result, 100, Policy(max_noise="100%")).amounts.values()) == 100


def test_a_function_does_not_pass_for_the_metric_whose_name_it_bears(trained, run, rescore):
    def accuracy(outputs, labels):
        return (outputs.argmax(1) == labels)[labels < 2].double().mean()

    own = fedworth.value(run, trained.model, TEST, metric=accuracy)
    with pytest.raises(FedworthError, match="another function"):
        fedworth.verify(own, policy=Policy(metric="accuracy"))
    with pytest.raises(FedworthError, match="built-in metric"):
        rescore(own.model_copy(update={"metric_built_in": True}), metric=accuracy)


def test_named_inputs_are_hashed_with_their_names_and_an_older_hash_still_matches():
    left, right, labels = TEST[0][:, :10], TEST[0][:, 10:], TEST[1]
    true, swapped, reordered = (
        TestSet((inputs, labels), 0)
        for inputs in ({"a": left, "b": right}, {"b": left, "a": right}, {"b": right, "a": left})
    )
    assert reordered.sha256() == true.sha256() != swapped.sha256(true.sha256())
    older = TestSet((left, right, labels), 0).sha256()
    assert true.sha256(older) == older


def test_a_loader_that_shuffles_with_its_own_generator_verifies(trained, run, rescore):
    generator = torch.Generator().manual_seed(7)
    loader = DataLoader(TensorDataset(*TEST), 64, shuffle=True, generator=generator)
    result = fedworth.value(run, trained.model, loader)
    first_pass = list(map(tuple, loader))
    state = generator.get_state()
    assert rescore(result, test=loader).largest_difference == 0
    assert torch.equal(generator.get_state(), state)
    assert TestSet(first_pass, 0).sha256() == result.test_sha256


@pytest.mark.parametrize("way", ["model", "evaluate"])
def test_a_row_at_a_tie_may_turn_on_other_hardware_and_no_other_row(tmp_path, way):
    # Under the final model the first row's two logits are equal, and the machines round apart.
    weights = {"a": [[2.0, 0.0], [0.0, 1.0]], "b": [[0.0, 0.0], [0.0, 1.0]]}
    models = {client: {"weight": torch.tensor(weight)} for client, weight in weights.items()}
    with fedworth.Recorder(run := tmp_path / "run", {"weight": -torch.eye(2)}) as recorder:
        recorder.add_round(models, {"a": 1, "b": 1}, {"weight": torch.eye(2)})
    rows = torch.tensor([[1.0, 1.0], *[[1.0, -1.0], [-1.0, 1.0]] * 5]), torch.tensor([1, *[0, 1] * 5])

    def machine(error):
        model = nn.Linear(2, 2, bias=False)
        model.register_forward_hook(lambda _, __, logits: logits + torch.tensor([0, error]))

        def evaluate(state):
            logits = rows[0].numpy() @ state["weight"].T + [0, error]
            return (logits.argmax(1) == rows[1].numpy()).mean()

        return {"model": model, "test": rows} if way == "model" else {"evaluate": evaluate}

    result = fedworth.value(run, game="or", **machine(3e-7))
    checked = fedworth.verify(result, pot=100, run=run, **machine(-3e-7))
    assert checked.largest_difference == pytest.approx(1 / 11)
    with pytest.raises(FedworthError, match="lean most towards 'b'"):
        fedworth.verify(forged(result, lambda members: -(members == 1) / 11), run=run, **machine(-3e-7))


def test_a_result_verifies_after_rounds_and_solo_runs_were_added(trained, tmp_path):
    run, inputs, results = tmp_path / "run", {"model": trained.model, "test": TEST}, []
    with fedworth.Recorder(run, trained.initial) as recorder:
        for number, round_ in enumerate(trained.rounds[:3], 1):
            recorder.add_round(*round_)
            results.append(fedworth.value(run, rounds=number, **inputs))
            recorder.add_solo("abcd"[number], round_[0]["abcd"[number]], rounds=1)
        results.append(fedworth.value(run, rounds=2, **inputs))
        with pytest.raises(FedworthError, match=r"still being recorded.*rounds=3"):
            fedworth.value(run, **inputs)
    results.append(fedworth.value(run, **inputs))
    assert [len(result.alone) for result in results] == [0, 1, 2, 3, 3]
    notes = [fedworth.verify(result, run=run, **inputs).notes for result in results]
    assert "later rounds (2) and solo models (3)" in notes[0][0]
    assert not notes[-1]
    with pytest.raises(FedworthError, match=r"the score of 'b' alone is 0\.2,"):
        fedworth.verify(
            with_method_margins(altered(results[-1], lambda saved: saved["members"][1].update(alone=0.2))),
            run=run,
            **inputs,
        )


def test_rescoring_finds_a_deleted_warning_sign(rescore, tmp_path):
    trained = federations.train(federations.perceptron(), cheats={"d": dict})
    run = trained.record(tmp_path / "rider")
    with pytest.raises(FedworthError, match="lacks the warning sign no-update for 'd'"):
        rescore(fedworth.value(run, trained.model, TEST).model_copy(update={"signs": ()}), run=run)
