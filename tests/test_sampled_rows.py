import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

import fedworth
from fedworth import FedworthError, Policy
from fedworth.crowd.curve import Curve
from fedworth.estimators import sampled_rows, solve
from fedworth.estimators.recompute import on_saved_rows, saved_coalitions
from fedworth.estimators.sampled_rows import allocated, row_margin
from fedworth.results.parts import RowSample
from fedworth.scoring.module.network import Network
from fedworth.scoring.sampling import sampler
from tests import federations
from tests.federations import CLASSES, FEATURES
from tests.test_verify import forged

ROWS = 1210  # not a whole number of windows
TEST = federations.blobs(ROWS, seed=5)
CLIENTS = "abcdefg"
SOME = np.array([[1, 1, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0, 1]], bool)


def module(outputs=CLASSES, *last):
    """Not a plain perceptron, which has a scorer of its own."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, outputs), *last)


def each_client(change):
    return {client: change(*federations.skewed(place)) for place, client in enumerate(CLIENTS)}


def as_tokens(inputs, labels):
    """Two to a row, and the second is often ignored."""
    rows, labels = len(labels) // 2, labels[: len(labels) // 2 * 2].view(-1, 2).clone()
    labels[::3, 1] = -100
    return inputs[: 2 * rows].view(rows, 2, -1), labels


def as_masks(inputs, labels):
    return inputs, (inputs[:, :9] > 0).float().view(-1, 1, 3, 3)


def as_numbers(inputs, labels):
    return inputs, inputs[:, :2] + labels[:, None]


def as_yes_or_no(inputs, labels):
    return inputs, (labels[:, None] < 2).float()


def as_one_hot(inputs, labels):
    return inputs, functional.one_hot(labels, CLASSES).float()


def as_several_labels(inputs, labels):
    """The first is often ignored."""
    answers = (inputs[:, :3] > 0).float()
    answers[::4, 0] = -100
    return inputs, answers


def loss_of_known_labels(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs[labels >= 0], labels[labels >= 0])


class Squeezing(nn.Module):
    def forward(self, inputs):
        return inputs.squeeze()


TASKS = {
    "one-hot": (module, as_one_hot, functional.cross_entropy),
    "several labels": (partial(module, 3), as_several_labels, loss_of_known_labels),
    "squeezed": (
        partial(module, 1, Squeezing()),
        lambda inputs, labels: (inputs, (labels < 2).float()),
        functional.binary_cross_entropy_with_logits,
    ),
    "float64": (
        lambda: module().double(),
        lambda inputs, labels: (inputs.double(), labels),
        functional.cross_entropy,
    ),
    "classes": (module, lambda *rows: rows, functional.cross_entropy),
    "probabilities": (
        partial(module, CLASSES, nn.Softmax(1)),
        lambda *rows: rows,
        lambda outputs, labels: functional.nll_loss(outputs.log(), labels),
    ),
    "yes or no": (partial(module, 1, nn.Sigmoid()), as_yes_or_no, functional.binary_cross_entropy),
    "numbers": (partial(module, 2), as_numbers, functional.mse_loss),
    "tokens": (module, as_tokens, lambda outputs, labels: functional.cross_entropy(outputs.mT, labels)),
    "masks": (
        partial(module, 9, nn.Unflatten(1, (1, 3, 3))),
        as_masks,
        partial(functional.binary_cross_entropy_with_logits, weight=torch.tensor(30.0)),
    ),
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    made = {}

    def of(task="classes"):
        if task not in made:
            build, change, loss = TASKS[task]
            trained = federations.train(build(), rounds=2, data=each_client(change), loss=loss)
            made[task] = trained.record(tmp_path_factory.mktemp("run") / "run"), trained.model, change(*TEST)
        return made[task]

    return of


@pytest.fixture(scope="module")
def result(federation):
    return fedworth.value(*federation(), estimator="sampled-rows", precision=0.03)


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(solve, "_WORTH_SAMPLING", 0)


def fixed_windows(draws, rows):
    return lambda coalitions: (np.array(draws[: len(coalitions)]), np.full(len(coalitions), rows))


@pytest.mark.parametrize(
    ("task", "metric"),
    [
        ("classes", "accuracy"),
        ("classes", "macro-f1"),
        ("classes", "auroc"),
        ("classes", "perplexity"),
        ("probabilities", "log-loss"),
        ("yes or no", "balanced-accuracy"),
        ("numbers", "r2"),
        ("tokens", "log-loss"),
        ("masks", "dice"),
    ],
)
def test_payouts_are_within_the_precision_of_exact_ones(federation, task, metric):
    exact, sampled = (
        fedworth.value(*federation(task), metric=metric, baseline="initial", estimator=name)
        for name in ("exact", "sampled-rows")
    )
    assert min(sampled.row_sample.rows) < ROWS / 3
    assert sum(abs(sampled.shares[c] - exact.shares[c]) for c in CLIENTS) / 2 < 0.01
    assert sum(sampled.values.values()) == pytest.approx(exact.everyone - exact.nobody)
    for found, true in zip(sampled.members, exact.members, strict=True):
        assert abs(found.value - true.value) < 2 * found.sampling
        assert found.by_class == pytest.approx(true.by_class, abs=0.01)


@pytest.mark.parametrize(
    ("task", "metric", "windows"),
    [
        ("classes", "accuracy", ROWS),
        ("numbers", "absolute-error", ROWS),
        ("one-hot", "accuracy", ROWS),
        ("several labels", "accuracy", ROWS),
        ("squeezed", "brier", ROWS),
        ("float64", "log-loss", ROWS),
        ("tokens", "accuracy", ROWS // 2 // 40),
        ("masks", "iou", ROWS // 40),
    ],
)
def test_the_mean_over_all_windows_is_the_score_on_all_rows_in_every_column(
    federation, task, metric, windows
):
    game, coalition = federations.game(*federation(task), metric=metric), SOME[:1]
    estimates = game.sampled(fixed_windows(range(windows), 80)).scores(coalition.repeat(windows, axis=0))
    assert estimates[:, 0].std() > 0
    assert estimates.mean(axis=0) == pytest.approx(game.scores(coalition)[0], abs=1e-4)


def test_the_fitted_control_leaves_less_noise_than_the_final_model(federation, monkeypatch):
    def noise():
        game = federations.game(*federation(), metric="log-loss")
        return game.sampled(fixed_windows(range(0, 3100, 31), 40))(SOME[:1].repeat(100, axis=0)).std()

    fitted = noise()
    monkeypatch.setattr(sampler, "_MOST_REFERENCES", 0)
    assert 0 < fitted < noise() / 2


def test_the_margin_is_that_of_the_errors(federation):
    game = federations.game(*federation(), metric="log-loss")
    exact, errors = fedworth.shapley(game, estimator="exact").values, []
    for seed in range(8):
        found = fedworth.shapley(game, estimator="sampled-rows", seed=seed)
        errors += [(m.value - exact[m.client]) / (m.sampling / 1.96) for m in found.members]
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.4


def test_rows_of_several_lengths_are_sampled_as_they_are(federation):
    run, model, (inputs, labels) = federation("tokens")
    batches = zip(inputs.split(55), labels.split(55), strict=True)
    ragged = [(x[:, : 1 + i % 2], y[:, : 1 + i % 2]) for i, (x, y) in enumerate(batches)]
    game, windows = federations.game(run, model, ragged, metric="log-loss"), len(labels) // 40
    estimates = game.sampled(fixed_windows(range(windows), 40))(SOME[:1].repeat(windows, axis=0))
    assert estimates.mean() == pytest.approx(game(SOME[:1])[0], abs=1e-5)


def test_a_causal_model_is_sampled_with_its_masks_and_shifted_labels(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=6, n_embd=8, n_layer=1, n_head=2))
    initial = dict(model.named_parameters())
    sent = {c: {key: t.detach() + 0.1 * torch.randn_like(t) for key, t in initial.items()} for c in CLIENTS}
    weights = dict.fromkeys(CLIENTS, 1)
    trained = federations.Trained(model, initial, [(sent, weights, federations.mean(sent, weights))])
    tokens, lengths = torch.randint(11, (330, 6)), torch.randint(1, 7, (330, 1))
    test = {"input_ids": tokens, "attention_mask": (torch.arange(6) < lengths).long()}
    game, windows = federations.game(trained.record(tmp_path / "run"), model, test, metric="log-loss"), 8
    estimates = game.sampled(fixed_windows(range(windows), 80)).scores(SOME[:1].repeat(windows, axis=0))
    assert estimates[:, 0].std() > 0
    assert estimates.mean(axis=0) == pytest.approx(game.scores(SOME[:1])[0], abs=1e-5)


def test_a_smaller_gain_or_precision_takes_more_rows_and_the_rare_sizes_take_most():
    spreads = [0, 0, *[0.1] * 8, 0]
    usual, small_gain, precise = (
        allocated(spreads, 10_000, *t) for t in [(0.5, None), (0.1, None), (0.5, 0.002)]
    )
    assert small_gain == precise
    assert sum(usual.rows) < sum(precise.rows)
    assert usual.rows[5] < usual.rows[2] < usual.rows[9] < usual.rows[1] == 10_000
    assert row_margin(allocated(spreads, 10_000, 1e-9, None)) == 0
    assert allocated(spreads, 10_000, -1, None).rows[2:10] == (40,) * 8


def test_a_pilot_that_meets_no_row_that_turns_still_allows_for_some(federation):
    run, model, (inputs, labels) = federation()
    game = federations.game(run, model, (inputs[:1].expand(ROWS, -1), labels[:1].expand(ROWS)))
    assert min(sampled_rows._pilot_spreads(game, 0)[2:-1]) == pytest.approx((2 / 1920) ** 0.5)


def test_auto_samples_the_rows_of_a_costly_model_and_runs_it_far_less(federation, costly, monkeypatch):
    rows, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda self, x: rows.append(len(*x)) or forward(self, x))
    found = fedworth.value(*federation(), metric="log-loss")
    assert (found.estimator, found.not_automatic, found.evaluations) == ("sampled-rows", (), 128)
    assert sum(rows) < 128 * ROWS / 3


class Dropping(nn.Module):
    def forward(self, inputs):
        return functional.dropout(inputs, 0.1, training=True)


class Jittering(nn.Module):
    def forward(self, inputs):
        return inputs + 1e-6 * torch.randn_like(inputs)


def test_a_barely_random_model_repeats_and_leaves_the_callers_draws_alone(federation):
    (run, _, test), model = federation(), module(CLASSES, Jittering())
    before = torch.get_rng_state()
    first = fedworth.value(run, model, test, metric="log-loss", estimator="sampled-rows")
    assert first.row_sample
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(1)
    assert fedworth.value(run, model, test, metric="log-loss", estimator="sampled-rows") == first


class Centring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


@pytest.mark.parametrize(
    ("last", "metric"),
    [
        (Dropping(), "accuracy"),
        (Centring(), "accuracy"),
        (nn.Identity(), "average-precision"),
        (nn.Identity(), lambda outputs, labels: (outputs.argmax(1) == labels).float().mean()),
    ],
    ids=["random", "batch statistics", "average precision", "own metric"],
)
def test_rows_are_not_sampled_where_that_is_unsound(federation, costly, last, metric):
    run, _, test = federation()
    game = federations.game(run, module(CLASSES, last), test, metric=metric)
    assert solve.automatic(game, None, None).name == "exact"
    assert fedworth.shapley(game, estimator="sampled-rows").row_sample is None


TABLES = {
    "frame": (lambda rows: pd.DataFrame(rows, index=np.arange(len(rows))[::-1]), np.array),
    "sparse": (sparse.csr_matrix, lambda rows: rows.toarray()),
    "texts": (
        lambda rows: [json.dumps(row) for row in rows.tolist()],
        lambda rows: np.float32([json.loads(row) for row in rows]),
    ),
}


def predictor(read, finish=lambda outputs: outputs):
    model = module()

    @torch.no_grad()
    def predict(weights, rows):
        model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
        return finish(model(torch.from_numpy(read(rows)))).numpy()

    return predict


@pytest.mark.parametrize("kind", TABLES)
def test_predict_gets_the_picked_rows_of_a_table(federation, kind):
    (run, _, (inputs, labels)), (as_table, read) = federation(), TABLES[kind]
    # With its first rows alike, any of them would pass for the others.
    rows = np.concatenate([inputs[:1].expand(ROWS // 2, -1), inputs[ROWS // 2 :]])
    plain, table = (
        federations.game(run, predictor(reader), (given, labels), metric="log-loss")
        for given, reader in [(rows, np.array), (as_table(rows), read)]
    )
    windows = fixed_windows([3, 700], 80)
    assert table.sample_rows() == ROWS
    assert table.sampled(windows)(SOME) == pytest.approx(plain.sampled(windows)(SOME), abs=1e-5)
    assert table.tested_alone().numpy() == pytest.approx(table.scores(np.eye(7, dtype=bool)), abs=1e-5)


def test_scoring_the_clients_alone_does_not_run_the_final_model_again(federation, monkeypatch):
    game = federations.game(*federation("masks"), metric="dice")
    monkeypatch.setattr(sampler, "FinalControl", None)
    assert game.sampler
    assert game.tested_alone().numpy() == pytest.approx(game.scores(np.eye(7, dtype=bool)))


def test_class_numbers_are_not_sampled(federation):
    run, _, test = federation()
    assert not federations.game(
        run, predictor(np.array, lambda outputs: outputs.argmax(1)), test
    ).sample_rows()


def test_a_client_without_weight_keeps_its_value_of_zero(costly, tmp_path):
    trained = federations.train(module(), CLIENTS, rounds=1)
    ((models, weights, _),) = trained.rounds
    weights["a"] = 0
    trained.rounds = [(models, weights, federations.mean(models, weights))]
    assert fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST).values["a"] == 0


@pytest.mark.parametrize("task", ["classes", "masks"])
def test_a_broken_model_has_no_score_and_leaves_the_others_alone(federation, task):
    game = federations.game(*federation(task), metric="dice" if task == "masks" else "accuracy")
    models, windows = game.models(torch.tensor(SOME)), (torch.tensor([3, 4]), torch.tensor([40, 40]))
    intact = game.sampler.scores(models, *windows)
    models.coefficients[0] = torch.nan
    found = game.sampler.scores(models, *windows)
    assert found[0].isnan().all()
    assert found[1].equal(intact[1])


def test_a_test_set_too_small_to_sample_gives_the_exact_values(federation):
    run, model, _ = federation()
    exact, sampled = (
        fedworth.value(run, model, federations.blobs(90, 1), estimator=name)
        for name in ("exact", "sampled-rows")
    )
    assert (sampled.values, sampled.pot_noise) == (pytest.approx(exact.values), 0)


def test_another_machine_scores_the_same_rows(federation, result):
    run = federation()[0]
    spec = on_saved_rows(result, federations.game(*federation(), baseline="auto")).spec()
    shipped = pickle.loads(pickle.dumps(spec.build))(run, "cpu")
    found = shipped(saved_coalitions(result)[::-1].copy())[::-1]
    assert found == pytest.approx(list(result.utilities.values()), abs=1e-6)


def test_a_valuation_resumes_only_on_the_same_rows(federation, result):
    game = federations.game(*federation())
    other_seed = result.model_copy(update={"seed": 1})
    games = game, on_saved_rows(result, game), on_saved_rows(other_seed, game)
    assert len({each.identity() for each in games}) == 3


def rescore(result, federation):
    run, model, test = federation()
    return fedworth.verify(result, pot=100, run=run, model=model, test=test)


def test_a_saved_result_verifies_against_the_run(federation, result, tmp_path):
    result.save(tmp_path / "result.json")
    assert rescore(tmp_path / "result.json", federation).largest_difference == 0


def test_instalments_on_sampled_rows_are_saved_and_rescored(federation, tmp_path):
    policy = Policy(estimator="sampled-rows", metric="log-loss")
    first, second = (fedworth.value(*federation(), rounds=rounds, policy=policy) for rounds in (1, 2))
    assert None not in (first.row_sample, second.row_sample)
    fedworth.pay(second, 100, earlier=[fedworth.pay(first, 50)]).save(tmp_path / "payout.json")
    checked = rescore(tmp_path / "payout.json", federation)
    assert (checked.largest_difference, checked.payout.total, checked.notes) == (0, 150, ())


def test_payees_of_several_ids_with_solo_runs_are_valued_and_verified(tmp_path):
    trained = federations.train(module(), CLIENTS, rounds=2)
    with fedworth.Recorder(run := tmp_path / "run", trained.initial) as recorder:
        for client, rows in each_client(lambda *rows: rows).items():
            alone = federations.train(module(), rounds=2, data={client: rows})
            recorder.add_solo(client, alone.rounds[-1][2], rounds=2)
        for round_ in trained.rounds:
            recorder.add_round(*round_)
    exact, sampled = (
        fedworth.value(run, trained.model, TEST, policy=Policy(roster={"a": "g"}, estimator=name))
        for name in ("exact", "sampled-rows")
    )
    assert sampled.alone == pytest.approx(exact.alone)
    assert sampled.shares != exact.shares
    assert sampled.shares == pytest.approx(exact.shares, abs=0.005)
    assert fedworth.verify(sampled, run=run, model=trained.model, test=TEST).rescored


def test_rows_that_the_spreads_do_not_give_are_refused(result):
    sample = result.row_sample
    other = sample.model_copy(update={"rows": (*sample.rows[:3], sample.rows[3] + 40, *sample.rows[4:])})
    with pytest.raises(FedworthError, match="its spreads give"):
        fedworth.verify(result.model_copy(update={"row_sample": other}))


def test_spreads_that_the_pilot_does_not_find_are_refused(federation, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sampled_rows, "_pilot_spreads", lambda game, seed: [0.0] * 8)
        chosen = fedworth.value(*federation(), estimator="sampled-rows")
    with pytest.raises(FedworthError, match="spreads in the pilot"):
        rescore(chosen, federation)


def test_a_forged_utility_is_no_tie(federation, result):
    with pytest.raises(FedworthError, match="lean most towards 'a'"):
        rescore(forged(result, lambda members: 0.02 * (members & 1) * (members < 127)), federation)


@pytest.mark.parametrize(
    "change",
    [{"estimator": "exact"}, {"row_sample": {"rows": [ROWS], "spreads": [0]}}],
)
def test_a_file_whose_row_sample_does_not_fit_is_damaged(result, tmp_path, change):
    (path := tmp_path / "result.json").write_text(json.dumps(json.loads(result.to_json()) | change))
    with pytest.raises(FedworthError, match=r"damaged.*row sample"):
        fedworth.Result.load(path)


@pytest.mark.parametrize(("library", "holds"), [("0.3.0", True), ("0.4.0", False)])
def test_what_auto_chose_before_rows_were_sampled_still_verifies(federation, monkeypatch, library, holds):
    then = fedworth.value(*federation()).model_copy(update={"library": library})
    monkeypatch.setattr(solve, "_WORTH_SAMPLING", 0)
    if holds:
        assert rescore(then, federation).rescored
    else:
        with pytest.raises(FedworthError, match="not automatic"):
            rescore(then, federation)


def test_a_pilots_curve_does_not_take_the_rows_noise_for_a_trainings_luck():
    random, sample = np.random.default_rng(0), RowSample(rows=(10**6, *[40] * 10), spreads=(0.2,) * 11)
    coalitions = np.arange(1, 1024)[:, None] >> np.arange(10) & 1 == 1
    scores = 1 - coalitions.sum(1) ** -0.5 + random.normal(0, (0.02**2 + sample.variance(5)) ** 0.5, 1023)
    assert Curve(coalitions, scores, np.ones(10), sample.variance(5)).scatter == pytest.approx(0.02, rel=0.2)
