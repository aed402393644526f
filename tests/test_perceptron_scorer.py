import copy
import itertools
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedworth
from fedworth.scoring.inputs import Batch, Inputs
from fedworth.scoring.module import tuning
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.output_layer import output_layer
from fedworth.scoring.perceptron import fused
from fedworth.scoring.perceptron import scorer as perceptron
from fedworth.scoring.perceptron.low_rank import factorise
from fedworth.scoring.setup import ScoringInputs
from fedworth.valuation import make_game
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, shapley_by_permutations
from tests.test_games import plain_or, two_classes_each


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.second, self.first = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, FEATURES)
        self.compute = forward

    def forward(self, x):
        return self.compute(self, x)


class Squared(nn.Linear):
    def forward(self, x):
        return super().forward(x) ** 2


def hooked():
    model = federations.perceptron()
    model[0].register_forward_hook(lambda module, inputs, output: output.flip(1))
    return model


def frozen(*names):
    model = nn.Sequential(
        nn.Linear(FEATURES, 12), nn.Tanh(), nn.Linear(12, 9), nn.ReLU(), nn.Linear(9, CLASSES)
    )
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def through_numpy(m, x):
    hidden = m.first(x)
    hidden.detach().numpy()[:, 0] = 0
    return m.second(hidden)


PERCEPTRONS = {
    "sequential": federations.perceptron,
    "one layer": lambda: nn.Linear(FEATURES, CLASSES, bias=False),
    "deep": frozen,
    "frozen parts": lambda: frozen("0.weight", "0.bias", "4.weight"),
    "frozen bias": lambda: frozen("0.bias"),
    "dropout": lambda: nn.Sequential(
        nn.Linear(FEATURES, 8), nn.LeakyReLU(0.3, True), nn.Dropout(), nn.Linear(8, CLASSES)
    ),
    "own class": lambda: Own(lambda m, x: m.second(functional.gelu(m.first(x.view(x.size(0), -1))))),
    "scaled input": lambda: Own(lambda m, x: m.second(m.first((x - 1) / 2).relu()).log_softmax(dim=1)),
    "one layer twice": lambda: Own(lambda m, x: m.second(m.first(torch.tanh(m.first(x))))),
}
LOOKALIKES = {
    "skip connection": lambda: Own(lambda m, x: m.second(m.first(x).relu() + x)),
    "subclass": lambda: nn.Sequential(Squared(FEATURES, 8), nn.Linear(8, CLASSES)),
    "hook": hooked,
    "layer norm": lambda: nn.Sequential(nn.Linear(FEATURES, 8), nn.LayerNorm(8), nn.Linear(8, CLASSES)),
    "softmax over rows": lambda: Own(lambda m, x: m.second(m.first(x).softmax(0))),
    "branch on weights": lambda: Own(lambda m, x: m.second(m.first(x if m.first.bias[0] < 9 else -x))),
    "branch on activations": lambda: Own(lambda m, x: m.second(h if (h := m.first(x)).max() < 99 else -h)),
    "branch on batch size": lambda: Own(
        lambda m, x: m.second(m.first(x).relu() if len(x) > 500 else m.first(x))
    ),
    "numpy": lambda: Own(through_numpy),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(FEATURES, CLASSES)),
}


def both_ways(tmp_path, monkeypatch, model, test, game, **options):
    run = federations.train(model, "abcde", rounds=3).record(tmp_path / "run")
    chosen = fedworth.value(run, model, test, game=game, **options)
    monkeypatch.setattr(perceptron, "trace_perceptron", lambda *_: None)
    return chosen, fedworth.value(run, model, test, game=game, **options)


@pytest.mark.parametrize("game", ["or", "replay"])
@pytest.mark.parametrize("name", PERCEPTRONS)
def test_perceptrons_get_the_quick_scorer_and_the_same_values(tmp_path, monkeypatch, name, game):
    torch.manual_seed(0)
    tuned, general = both_ways(tmp_path, monkeypatch, PERCEPTRONS[name](), TEST, game)
    assert (tuned.evaluator, general.evaluator) == ("perceptron", "general")
    assert tuned.members == general.members


@pytest.mark.parametrize(
    ("last", "metric"), [([], "accuracy"), ([], "macro-f1"), ([nn.LogSoftmax(1)], "accuracy")]
)
@pytest.mark.parametrize("widths", [[16], [7, 70, 5]])
def test_the_compiled_kernel_gives_the_same_values(tmp_path, monkeypatch, widths, last, metric):
    torch.manual_seed(0)
    sizes = itertools.pairwise([FEATURES, *widths, CLASSES])
    parts = [
        part for depth, size in enumerate(sizes) for part in (nn.Linear(*size, bias=depth != 2), nn.ReLU())
    ]
    monkeypatch.setattr(perceptron, "COMPILED_JOB", 0)
    monkeypatch.setattr(fused, "perceptrons", kernel := Mock(wraps=fused.perceptrons))
    model, test = nn.Sequential(*parts[:-1], *last), federations.blobs(1100, 7)
    tuned, general = both_ways(tmp_path, monkeypatch, model, test, "or", metric=metric, device="cpu")
    assert kernel.called
    assert tuned.members == general.members


def test_a_linear_model_gets_the_same_values_where_bounds_change_only_some_coalitions(tmp_path, monkeypatch):
    torch.manual_seed(0)
    data = {client: (inputs.abs(), labels) for client, (inputs, labels) in two_classes_each().items()}
    trained, test = (
        federations.train(nn.Linear(FEATURES, CLASSES), rounds=12, data=data),
        (TEST[0].abs(), TEST[1]),
    )
    valued = partial(fedworth.value, trained.record(tmp_path / "run"), trained.model, test, metric="log-loss")
    monkeypatch.setattr("fedworth.updates.batch.BLOCK_NUMBERS", 300)
    tuned = valued().utilities
    monkeypatch.undo()
    monkeypatch.setattr(perceptron, "trace_perceptron", lambda *_: None)
    assert tuned == pytest.approx(valued().utilities, abs=1e-5)
    valued = partial(valued, output_layer=[])
    assert 0 < sum(abs(utility - tuned[name]) > 1e-4 for name, utility in valued().utilities.items()) < 14


def scaled_afterwards():
    model = nn.Sequential(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, 1), nn.PReLU())
    return model, ["2.weight", "2.bias"]


def declared_backwards():
    model = Own(lambda m, x: m.second(m.first(x).relu()).to(m.first.weight.dtype))
    model.second = nn.Linear(FEATURES, FEATURES)
    return model, ["second.weight", "second.bias"]


@pytest.mark.parametrize(
    "case",
    [
        scaled_afterwards,
        declared_backwards,
        lambda: (nn.Sequential(nn.Linear(FEATURES, 4), nn.BatchNorm1d(4)), ["0.weight", "0.bias"]),
        lambda: (Own(lambda m, x: m.first(x)[:, :CLASSES]), []),
    ],
)
def test_the_output_layer_is_the_last_matrix_used(case):
    model, expected = case()
    network, sample = Network(model, model.state_dict(), "cpu"), Batch(Inputs((TEST[0][:4],)), TEST[1][:4])
    assert output_layer(network, sample, network(sample).shape[1]) == expected


def test_the_compiled_kernel_breaks_ties_as_argmax_does_and_reports_overflow():
    first = torch.ones(1, 1, 1), None
    later = torch.tensor([[0.0, 1, 1], [1, 1, 1], [0, 0, 3e38]])[:, :, None], None
    ((_, guesses),) = fused.fused_outputs([torch.tensor([[2.0]])], first, torch.ones(3, 1), [later], True)
    assert guesses.flatten().nan_to_num(-1).tolist() == [1, 0, -1]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("widths", [(9, 13, 1), (40, 6, 25, 7)])
def test_the_compiled_kernel_gives_the_outputs_of_torch(monkeypatch, widths, mixed, threads):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(fused, "_OUTPUT_NUMBERS", 1)
    features = torch.randn(700, widths[0]) * (torch.rand(700, widths[0]) < 0.05)
    features[:64] = 0
    first, *later = ((torch.randn(8, b, a), torch.randn(8, b)) for a, b in itertools.pairwise(widths))
    first, mixing = ((first[0][:3], first[1][:3]), torch.randn(8, 3)) if mixed else (first, None)
    expected = first[0] @ features.T + first[1][..., None]
    expected = torch.einsum("mk,kur->mur", mixing, expected) if mixed else expected
    for weights, biases in later:
        expected = weights @ expected.relu() + biases[..., None]
    found = torch.full_like(expected, torch.nan)
    for rows, outputs in fused.fused_outputs(features.split([601, 2, 97]), first, mixing, later, False):
        found[..., rows] = outputs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_in_the_compiled_kernel_a_broken_model_leaves_the_others_alone():
    first, later = torch.tensor([1, torch.nan, 2]).view(3, 1, 1), torch.ones(3, 1, 1)
    ((_, outputs),) = fused.fused_outputs([torch.ones(1, 1)], (first, None), None, [(later, None)], False)
    assert outputs.flatten().nan_to_num(-1).tolist() == [1, -1, 2]


@pytest.mark.parametrize("biases", [torch.ones(1, 3), torch.ones(2, 2), torch.ones(1, 2).double()])
def test_the_compiled_kernel_refuses_tensors_that_it_would_overrun(biases):
    first, later = (torch.ones(1, 2, 4), biases), (torch.ones(1, 3, 2), None)
    with pytest.raises(ValueError, match="biases 0 must be"):
        list(fused.fused_outputs([torch.ones(5, 4)], first, None, [later], False))


def test_valuing_a_perceptron_imports_neither_numba_nor_scipys_optimisers():
    program = "import sys, fedworth.valuation, fedworth.scoring.perceptron.fused; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert {"llvmlite", "numba", "scipy.optimize"} & set(modules.split()) == {"llvmlite"}


@pytest.mark.parametrize("metric", ["accuracy", "log-loss", "auroc"])
def test_solo_models_go_through_the_compiled_kernel_side_by_side(tmp_path, monkeypatch, metric):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 9), nn.ReLU(), nn.Linear(9, CLASSES))
    model[0].bias.requires_grad_(False)
    run, test = federations.train(model, "abc").record(tmp_path / "run"), federations.blobs(1100, 7)
    trained = {key: tensor for key, tensor in model.state_dict().items() if key != "0.bias"}
    states = [{key: tensor + torch.randn_like(tensor) for key, tensor in trained.items()} for _ in range(5)]
    loaders, weights = [partial(dict, state) for state in states], torch.randn(6, 5).softmax(1)
    scorer = make_game(fedworth.Run(run), ScoringInputs(model, test, metric=metric, device="cpu")).scorer
    expected = scorer.ensemble(loaders)(weights)
    monkeypatch.setattr(perceptron, "COMPILED_JOB", 0)
    monkeypatch.setattr(perceptron, "_MOST_UNMIXED", 3)
    monkeypatch.setattr(scorer.model, "load", Mock(side_effect=AssertionError))
    torch.testing.assert_close(scorer.ensemble(loaders)(weights), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_get_the_general_scorer(tmp_path, name):
    torch.manual_seed(0)
    trained = federations.train(LOOKALIKES[name](), "ab", rounds=2)
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, federations.blobs(1100, seed=7))
    assert result.evaluator == "general"


def test_the_general_scorer_is_a_plain_loop(tmp_path):
    trained = federations.train(hooked(), "abc")
    result = fedworth.value(
        trained.record(tmp_path / "run"), trained.model, TEST, game="or", baseline="initial"
    )
    assert result.values == pytest.approx(shapley_by_permutations(lambda s: plain_or(trained, s), "abc"))


class Convolved(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.convolution, self.head, self.flatten = nn.Conv2d(1, 4, 2), nn.Linear(48, CLASSES), flatten

    def forward(self, x):
        return self.head(self.flatten(self.convolution(x.view(-1, 1, 5, 4)).relu(), (len(x), -1)))


@pytest.mark.parametrize("flatten", [torch.reshape, torch.Tensor.view])
def test_convolutions_work_whether_or_not_the_model_takes_channels_last(tmp_path, flatten):
    torch.manual_seed(0)
    trained = federations.train(Convolved(flatten), "abc")
    result = fedworth.value(
        trained.record(tmp_path / "run"), trained.model, TEST, game="or", baseline="initial"
    )
    assert result.values == pytest.approx(shapley_by_permutations(lambda s: plain_or(trained, s), "abc"))


@pytest.mark.parametrize(
    ("build", "rows_at_once"),
    [
        (hooked, 50),
        (LOOKALIKES["softmax over rows"], None),
        (lambda: Own(lambda m, x: m.second(m.first(x) + torch.rand_like(x))), None),
    ],
)
def test_batches_are_cut_to_fit_the_cache_only_if_no_output_changes(
    tmp_path, monkeypatch, build, rows_at_once
):
    trained = federations.train(build(), "abc")
    run = trained.record(tmp_path / "run")
    expected = fedworth.shapley(federations.game(run, trained.model, device="cpu")).values
    monkeypatch.setattr(tuning, "_CACHED_NUMBERS", 50 * FEATURES)
    game = federations.game(run, trained.model, device="cpu")
    assert game.scorer.model.rows_at_once == rows_at_once
    assert fedworth.shapley(game).values == pytest.approx(expected)


def test_the_low_rank_shortcut_barely_moves_the_shares(tmp_path, monkeypatch):
    ranks = []

    def spy(coefficients, *others):
        factors = factorise(coefficients, *others)
        ranks.append((len(factors[1]), torch.linalg.matrix_rank(coefficients)) if factors else None)
        return factors

    monkeypatch.setattr(perceptron, "SMALL_JOB", 0)
    monkeypatch.setattr(perceptron, "factorise", spy)
    torch.manual_seed(0)
    # Mixing pays only where a first layer has many inputs and there are many models.
    wide = nn.Linear(FEATURES, 300).requires_grad_(False)
    model = nn.Sequential(wide, nn.Tanh(), nn.Linear(300, 16), nn.ReLU(), nn.Linear(16, CLASSES))
    run = federations.train(model, "abcdefgh", rounds=6).record(tmp_path / "run")
    tuned = fedworth.value(run, model, TEST, metric="log-loss")
    kept, full = ranks[-1]
    assert kept < full
    monkeypatch.setattr(perceptron, "trace_perceptron", lambda *_: None)
    general = fedworth.value(run, model, TEST, metric="log-loss")
    assert tuned.shares != pytest.approx(general.shares, abs=1e-8)
    assert tuned.shares == pytest.approx(general.shares, abs=3e-4)
    assert tuned.everyone == general.everyone


def test_factors_keep_every_model_within_the_tolerance():
    torch.manual_seed(0)
    coordinates = torch.randn(30, 30).double() * 0.5 ** torch.arange(30)
    coefficients = torch.randn(200, 30).double()
    coefficients[0] = 0
    mixing, basis = factorise(coefficients, coordinates, 1e-3, most=30)
    errors = ((mixing @ basis - coefficients) @ coordinates).norm(dim=1)
    assert len(basis) < 18
    assert (errors <= 1e-3 * (coefficients @ coordinates).norm(dim=1)).all()
    assert factorise(coefficients, coordinates, 1e-3, most=3) is None


def test_tied_outputs_go_to_the_first_class_as_in_argmax(tmp_path):
    model = nn.Linear(FEATURES, CLASSES)
    model.load_state_dict({key: 0 * tensor for key, tensor in model.state_dict().items()})
    result = fedworth.value(federations.train(model, "ab").record(tmp_path / "run"), model, TEST)
    assert result.initial == pytest.approx((TEST[1] == 0).double().mean().item())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("build", [federations.perceptron, hooked])
def test_cuda_agrees_with_the_cpu(tmp_path, build):
    trained = federations.train(build())
    run, on_gpu = trained.record(tmp_path / "run"), copy.deepcopy(trained.model).cuda()
    expected = fedworth.value(run, on_gpu, TEST, device="cpu").values
    assert fedworth.value(run, on_gpu, TEST, device="cuda").values == pytest.approx(expected, abs=1e-3)
    assert all(parameter.is_cuda for parameter in on_gpu.parameters())
