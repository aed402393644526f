"""PyTorch modules as people have them."""

import copy

import pytest
import torch
from torch import nn

import fedworth
from fedworth import FedworthError
from fedworth.scoring.module.network import Network
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, Trained

X, Y = TEST


def returning(build):
    class Own(nn.Sequential):
        def forward(self, inputs):
            features = self[1](self[0](inputs))
            return build(features, self[2](features))

    return Own


class Detached(nn.Sequential):
    def state_dict(self, *args, **kwargs):
        return {key: tensor.clone() for key, tensor in super().state_dict().items()}


class Paired(nn.Sequential):
    def forward(self, pair):
        return super().forward(pair[0] * pair[1])


class Imputes(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs[:, 1:].nan_to_num())


class TimeFirst(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs.T)


@pytest.mark.parametrize(
    ("kind", "test"),
    [
        (returning(lambda features, logits: (features, logits)), TEST),
        (returning(lambda features, logits: (logits.sum(), logits, features)), TEST),
        (returning(lambda features, logits: {"output": logits}), TEST),
        (returning(lambda features, logits: {"hidden": features, "scores": logits}), TEST),
        (Detached, TEST),
        (Paired, ((X, torch.ones_like(X)), Y)),
        (Imputes, (torch.cat([X[:, :1] * torch.nan, X], 1), Y)),
        (TimeFirst, [(x.T, y) for x, y in zip(X.split(64), Y.split(64), strict=True)]),
    ],
)
def test_the_values_are_those_of_the_plain_model(trained, run, kind, test):
    expected = fedworth.value(run, trained.model, TEST).values
    assert fedworth.value(run, kind(*trained.model), test).values == pytest.approx(expected)


def test_outputs_that_the_labels_cannot_tell_apart_must_be_named(trained, run):
    model, test = returning(lambda *both: both)(*trained.model), (X[Y < 3], Y[Y < 3])
    with pytest.raises(FedworthError, match=r"'0' \[2, 16\], '1' \[2, 4\]\. Name it with output="):
        fedworth.value(run, model, test)
    result = fedworth.value(run, model, test, output=1)
    assert result.values == pytest.approx(fedworth.value(run, trained.model, test).values)
    assert fedworth.verify(result, run=run, model=model, test=test).rescored


def test_a_state_dict_that_is_made_up_goes_back_through_the_models_own_loader(trained, run, tmp_path):
    class Halved(nn.Sequential):
        def state_dict(self):
            return {f"saved {key}": tensor / 2 for key, tensor in super().state_dict().items()}

        def load_state_dict(self, state):
            return super().load_state_dict({key[6:]: 2 * tensor for key, tensor in state.items()})

    def saved(state):
        return {f"saved {key}": tensor / 2 for key, tensor in state.items()}

    rounds = [({c: saved(m) for c, m in ms.items()}, w, saved(a)) for ms, w, a in trained.rounds]
    halved = Trained(trained.model, saved(trained.initial), rounds).record(tmp_path / "halved")
    result = fedworth.value(halved, Halved(*trained.model), TEST, game="or")
    assert result.values == pytest.approx(fedworth.value(run, trained.model, TEST, game="or").values)


def test_batches_stay_as_given_where_they_matter(trained, run):
    model = copy.deepcopy(trained.model).append(
        nn.BatchNorm1d(CLASSES, affine=False, track_running_stats=False)
    )
    batches = list(zip(X.split(5), Y.split(5), strict=True))
    model.load_state_dict(trained.rounds[-1][2])
    expected = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches) / len(Y)
    assert fedworth.value(run, model, batches).everyone == pytest.approx(expected)
    assert fedworth.value(run, model, TEST).everyone != pytest.approx(expected)


def test_whole_numbers_from_a_table_reach_an_embedding(tmp_path):
    torch.manual_seed(0)
    tokens = torch.randint(9, (300, 3))
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 3))
    data = {client: (part, part[:, 0] % 3) for client, part in enumerate(tokens.split(100))}
    run = federations.train(model, data=data).record(tmp_path / "run")
    expected = fedworth.value(run, model, data[0]).values
    assert fedworth.value(run, model, [part.double() for part in data[0]]).values == expected


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, CLASSES))


def recorded(trained, path, change):
    rounds = [({c: change(m) for c, m in ms.items()}, w, change(a)) for ms, w, a in trained.rounds]
    return Trained(trained.model, change(trained.initial), rounds).record(path)


def test_statistics_that_never_reached_the_run_are_refused_unless_frozen_or_meant(tmp_path):
    model = normalised()
    model.register_buffer("constant", torch.ones(3))
    trained = federations.train(model)
    run = recorded(
        trained, tmp_path / "run", lambda state: {k: state[k] for k, _ in model.named_parameters()}
    )
    with pytest.raises(FedworthError, match=r"2 of the model's statistics, such as '1\.running_mean'"):
        fedworth.value(run, model, TEST)
    meant = fedworth.value(run, model, TEST, as_given="*.running_*")
    assert meant.everyone == pytest.approx(trained.accuracy(trained.initial | fedworth.Run(run).latest()))
    model[1].requires_grad_(False)
    assert fedworth.value(run, model, TEST).values == meant.values


def test_everyone_has_the_servers_own_statistics_however_it_made_them(tmp_path):
    trained = federations.train(normalised())
    for *_, aggregate in trained.rounds:
        aggregate["1.running_mean"] += 1
    run = trained.record(tmp_path / "run")
    for game in ("replay", "or", "mr"):
        result = fedworth.value(run, trained.model, TEST, game=game)
        assert result.everyone == pytest.approx(trained.accuracy(trained.rounds[-1][2]))


def test_a_negative_variance_is_named(tmp_path):
    trained = federations.train(normalised())
    run = recorded(
        trained, tmp_path / "run", lambda state: state | {"1.running_var": state["1.running_var"] - 2}
    )
    with pytest.raises(FedworthError, match=r"variance '1\.running_var' is negative"):
        fedworth.value(run, trained.model, TEST)


@pytest.fixture(scope="module")
def language_run(tmp_path_factory):
    """Two clients who take one step on a Hugging Face causal model's LoRA adapters."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=12, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM"))
    initial = {key: p.detach().clone() for key, p in model.named_parameters() if p.requires_grad}
    models = {c: {key: t + 0.3 * torch.randn_like(t) for key, t in initial.items()} for c in "ab"}
    final = federations.mean(models, {"a": 1, "b": 1})
    run = Trained(model, initial, [(models, {"a": 1, "b": 1}, final)]).record(
        tmp_path_factory.mktemp("lm") / "run"
    )
    model.load_state_dict(final, strict=False)
    return model.eval(), run


def test_a_hugging_face_causal_model_scores_its_own_loss(language_run):
    model, run = language_run
    tokens = torch.randint(12, (10, 12))
    mask = (torch.arange(12) < torch.arange(3, 13)[:, None]).long()
    labels = tokens.masked_fill(mask == 0, -100)
    expected = model(input_ids=tokens, attention_mask=mask, labels=labels).loss.item()
    for test in (
        {"input_ids": tokens, "attention_mask": mask, "labels": labels},
        {"input_ids": tokens, "attention_mask": mask},
        (tokens, labels),
        [{"input_ids": row[kept == 1].tolist()} for row, kept in zip(tokens, mask, strict=True)],
    ):
        assert -fedworth.value(run, model, test, metric="log-loss").everyone == pytest.approx(expected, 1e-5)
    assert model.config.use_cache


@pytest.mark.parametrize(
    ("layer", "channels"),
    [
        (nn.Sequential(nn.Conv3d(1, 1, 1), nn.Flatten(1, 2)), 1),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(1, 9, 1)), 9),
    ],
)
def test_the_last_layer_shows_how_many_masks_there_are(tmp_path, layer, channels):
    """By its shape alone, a thin volume could be masks that overlap, and those of a signal a single image."""
    torch.manual_seed(0)
    volumes, state = torch.randn(6, 1, 3, 7, 8), layer.state_dict()
    found = layer(volumes).reshape(6, channels, -1) > 0
    masks = torch.rand(found.shape) < torch.rand(found.shape[2]) * torch.rand(6, channels, 1)
    run = Trained(layer, {k: -t for k, t in state.items()}, [({"a": state}, {"a": 1}, state)]).record(
        tmp_path / "run"
    )
    result = fedworth.value(run, layer, (volumes, masks.view_as(layer(volumes))), metric="dice")
    dice = (2 * (found & masks).sum(2) / (found.sum(2) + masks.sum(2))).nan_to_num(1)
    assert result.everyone == pytest.approx(dice.mean().item())


def test_a_large_vocabulary_is_run_a_row_at_a_time(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.Embedding(50, 2), nn.Linear(2, 50_000)), torch.randint(50, (4, 60))
    data = dict.fromkeys("ab", (tokens[:1, :2], tokens[:1, :2]))
    trained = federations.train(model, rounds=1, data=data, loss=lambda outputs, _: outputs[..., 0].sum())
    rows, call = [], Network.__call__
    monkeypatch.setattr(Network, "__call__", lambda self, batch: rows.append(len(batch)) or call(self, batch))
    result = fedworth.value(trained.record(tmp_path / "run"), model, (tokens, tokens), metric="log-loss")
    assert max(rows) == 1
    assert -result.initial == pytest.approx(
        nn.functional.cross_entropy(model(tokens).mT, tokens).item(), 1e-5
    )
