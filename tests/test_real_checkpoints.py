"""State dicts and test sets as people really have them. Each gives its clean form's values, or is refused."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fedworth
from fedworth import FedworthError, Recorder, Run
from fedworth.games import GAMES
from tests.federations import CLASSES, FEATURES, TEST, Trained, blobs, perceptron, train

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=[name for name in GAMES if name != "blend"])
def game(request):
    return request.param


@pytest.fixture
def values(tmp_path, game):
    names = itertools.count()

    def of(trained, model=None, test=TEST, **options):
        run = trained.record(tmp_path / f"run-{next(names)}")
        return fedworth.value(run, model or trained.model, test, game=game, **options).values

    return of


def changed(trained, sent=lambda state: state, aggregate=None, initial=None):
    """The same training with every state dict passed through a function."""
    rounds = [
        ({client: sent(state) for client, state in models.items()}, weights, (aggregate or sent)(result))
        for models, weights, result in trained.rounds
    ]
    return Trained(trained.model, (initial or sent)(trained.initial), rounds)


def each(function):
    return lambda state: {key: function(tensor) for key, tensor in state.items()}


def only(wanted):
    return lambda state: {key: tensor for key, tensor in state.items() if wanted(key)}


@pytest.fixture(scope="module")
def normalised():
    """BatchNorm, and clients whose inputs differ so much in scale that summed variances go negative."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(FEATURES, momentum=0.5), nn.Linear(FEATURES, CLASSES))
    data = {client: blobs(120, seed) for seed, client in enumerate("abc")}
    for client, scale in [("a", 0.5), ("c", 3)]:
        data[client] = data[client][0] * scale, data[client][1]
    return train(model, data=data)


def test_every_coalition_has_positive_variances(normalised, values):
    key, before, summed = "0.running_var", normalised.initial, normalised.initial["0.running_var"]
    for models, _, aggregate in normalised.rounds:
        summed, before = summed + models["a"][key] - before[key], aggregate
    assert summed.min() < 0

    class Watched(nn.Sequential):
        def forward(self, inputs):
            variance = self[0].running_var
            # NaN for a variance that is not positive, which valuing would refuse.
            return super().forward(inputs) + 0 * variance.log().sum()

    assert values(normalised, Watched(*normalised.model)) == pytest.approx(values(normalised), abs=0.003)


@pytest.mark.parametrize(
    "treat", [lambda t: t + 0.5, lambda t: t - 1, torch.zeros_like], ids=["mean", "cut", "zero"]
)
def test_integer_buffers_have_no_effect(normalised, values, treat):
    server = each(lambda tensor: tensor if tensor.is_floating_point() else treat(tensor))
    assert values(changed(normalised, aggregate=server)) == values(normalised)


def test_buffers_that_the_server_leaves_out_stay_as_they_began_in_every_coalition(normalised, values):
    parameters = only(lambda key: key.endswith(("weight", "bias")))
    untouched = changed(normalised, lambda state: normalised.initial | parameters(state))
    assert values(changed(normalised, aggregate=parameters)) == values(untouched) != values(normalised)


def test_buffers_that_nobody_sends_come_from_the_model_if_that_is_meant(normalised, values):
    model = copy.deepcopy(normalised.model)
    model[0].running_mean += 0.7
    buffers = dict(model.named_buffers())
    bare = changed(normalised, only(lambda key: key not in buffers))
    meant = values(bare, model, as_given="0")
    assert meant == values(changed(normalised, lambda state: state | buffers)) != values(bare, as_given="0")


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(FEATURES, CLASSES).requires_grad_(False)
        self.down, self.up = nn.Linear(FEATURES, 3, bias=False), nn.Linear(3, CLASSES, bias=False)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def test_clients_may_send_only_trainable_keys(values):
    whole, adapters = train(LowRank()), only(lambda key: not key.startswith("base"))
    expected = values(whole)
    assert sum(expected.values()) > 0.2
    assert values(changed(whole, adapters)) == expected
    assert values(changed(whole, adapters, initial=dict)) == expected


def test_a_recorded_key_that_the_model_lacks_is_refused_by_name(trained, values):
    with pytest.raises(FedworthError, match=r"'extra\.weight', which the model lacks"):
        values(changed(trained, lambda state: state | {"extra.weight": torch.ones(2)}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_full(trained, values, dtype):
    half = changed(trained, each(lambda tensor: tensor.to(dtype)))
    found = values(half, copy.deepcopy(trained.model).to(dtype))
    assert found == values(half)
    assert found == pytest.approx(values(trained), abs=0.01)


def test_tied_weights(values):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
            self.second.weight, self.head = self.first.weight, nn.Linear(FEATURES, CLASSES)

        def forward(self, inputs):
            return self.head(self.second(self.first(inputs).relu()))

    torch.manual_seed(0)
    tied = train(Tied())
    assert tied.initial["first.weight"].data_ptr() == tied.initial["second.weight"].data_ptr()
    expected = values(tied)
    assert sum(expected.values()) > 0.2
    assert values(changed(tied, only(lambda key: key != "second.weight"))) == expected
    assert values(changed(tied, only(lambda key: key != "first.weight"))) == expected


@pytest.mark.parametrize(
    "form",
    [
        each(lambda tensor: torch.stack([tensor, tensor], -1)[..., 0]),
        each(lambda tensor: tensor.t().contiguous().t()),
        each(lambda tensor: nn.Parameter(tensor)),
        each(lambda tensor: tensor.numpy()),
        each(lambda tensor: np.asfortranarray(tensor.numpy())),
        each(lambda tensor: tensor.numpy().astype(">f4")),
        pytest.param(each(torch.Tensor.cuda), marks=NEEDS_CUDA),
        lambda state: {f"module.{key}": tensor for key, tensor in state.items()},
        lambda state: {f"_orig_mod.{key}": tensor for key, tensor in state.items()},
        lambda state: {f"module._orig_mod.{key}": tensor for key, tensor in state.items()},
    ],
    ids=[
        "strided",
        "transposed",
        "parameters",
        "numpy",
        "fortran",
        "big-endian",
        "cuda",
        "module",
        "compiled",
        "both",
    ],
)
def test_the_form_of_a_state_dict_does_not_matter(trained, values, form):
    assert values(changed(trained, form)) == values(changed(trained, form, initial=dict)) == values(trained)


def test_a_wrapped_model_matches_plain_keys(trained, values):
    assert values(trained, nn.DataParallel(trained.model)) == values(trained)


def test_state_dicts_that_training_goes_on_changing(trained, tmp_path, run):
    server, clients = perceptron(), {client: perceptron() for client in "abcd"}
    with Recorder(tmp_path / "live", server.state_dict()) as recorder:
        for models, weights, aggregate in trained.rounds:
            for client, model in clients.items():
                model.load_state_dict(models[client])
            server.load_state_dict(aggregate)
            recorder.add_round({c: m.state_dict() for c, m in clients.items()}, weights, server.state_dict())
    assert Run(tmp_path / "live").fingerprint == Run(run).fingerprint


def test_clients_in_another_order_each_round(trained, values):
    orders = ["dcba", "bdac", "abcd", "cadb"]
    rounds = [
        ({client: models[client] for client in order}, weights, aggregate)
        for order, (models, weights, aggregate) in zip(orders, trained.rounds, strict=True)
    ]
    assert values(Trained(trained.model, trained.initial, rounds)) == values(trained)


def test_a_client_that_joins_late_and_skips_rounds_is_one_payee(values):
    found = values(
        train(perceptron(), rounds=5, present=lambda client, round_: client != "d" or round_ in (1, 3))
    )
    assert list(found) == list("abcd")
    assert 0 < found["d"] < max(found.values())


def test_weight_zero_adds_nothing(trained, values):
    junk = each(lambda tensor: torch.full_like(tensor, 1e3))(trained.initial)
    rounds = [
        (models | {"z": junk}, weights | {"z": 0}, result) for models, weights, result in trained.rounds
    ]
    assert values(Trained(trained.model, trained.initial, rounds)) == pytest.approx(
        values(trained) | {"z": 0}
    )


@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_round_with_no_replies(trained, values, place):
    rounds = list(trained.rounds)
    rounds.insert(place, ({}, {}, rounds[place - 1][2] if place else trained.initial))
    assert values(Trained(trained.model, trained.initial, rounds)) == pytest.approx(values(trained))


@pytest.mark.parametrize(
    ("weights", "bias", "message"),
    [
        ({"b": -1}, None, "round 3, the weight of client 'b'"),
        ({"b": np.nan}, None, "round 3, the weight of client 'b'"),
        (dict.fromkeys("abcd", 0), None, r"round 3, the weights of \['a', 'b', 'c', 'd'\] sum to 0"),
        ({}, torch.full([16], np.nan), r"round 3, client 'b' has non-finite .* '0\.bias'"),
        ({}, torch.full([16], -np.inf), r"round 3, client 'b' has non-finite .* '0\.bias'"),
        ({}, torch.ones(16, 1), r"round 3, client 'b' has the shape \[16, 1\] at '0\.bias'"),
    ],
)
def test_a_bad_round_is_refused_and_earlier_ones_stay(trained, tmp_path, weights, bias, message):
    models, good, aggregate = trained.rounds[2]
    bad = models | {"b": models["b"] | ({} if bias is None else {"0.bias": bias})}, good | weights, aggregate
    with pytest.raises(FedworthError, match=message):
        Trained(trained.model, trained.initial, [*trained.rounds[:2], bad]).record(tmp_path / "run")
    intact = Trained(trained.model, trained.initial, trained.rounds[:2]).record(tmp_path / "intact")
    assert Run(tmp_path / "run").fingerprint == Run(intact).fingerprint


@pytest.mark.parametrize(
    "test",
    [
        (TEST[0], TEST[1][:, None]),
        (TEST[0], TEST[1].float()),
        (TEST[0], TEST[1].double()[:, None].numpy()),
        (TEST[0], nn.functional.one_hot(TEST[1])),
        (TEST[0], nn.functional.one_hot(TEST[1]).float()),
        (TEST[0].double().numpy(), TEST[1].numpy().astype(np.uint8)),
    ],
    ids=["column", "floats", "float-column", "one-hot", "float-one-hot", "float64"],
)
def test_the_form_of_a_test_set_does_not_matter(trained, values, test):
    assert values(trained, test=test) == values(trained)


def test_a_single_logit_is_valued_like_two(values):
    torch.manual_seed(0)
    data = {client: blobs(40 + 40 * seed, seed, classes=2) for seed, client in enumerate("abc")}
    loss = nn.functional.binary_cross_entropy_with_logits
    single = train(
        nn.Linear(FEATURES, 1), data=data, loss=lambda out, labels: loss(out[:, 0], labels.float())
    )
    double = changed(single, each(lambda tensor: torch.cat([torch.zeros_like(tensor), tensor])))
    test = blobs(400, 1000, classes=2)
    assert values(single, test=test) == pytest.approx(values(double, nn.Linear(FEATURES, 2), test))


class Overflowing(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) / 0


@pytest.mark.parametrize(
    ("model", "test", "message"),
    [
        (None, (TEST[0], TEST[1] + 1), "label"),
        (None, (TEST[0], TEST[1] - 1), "label"),
        (None, (TEST[0][:0], TEST[1][:0]), "empty"),
        (Overflowing(*perceptron()), TEST, "non-finite"),
    ],
)
def test_a_test_that_cannot_be_scored_is_refused(trained, values, model, test, message):
    with pytest.raises(FedworthError, match=message):
        values(trained, model, test)
