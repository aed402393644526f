"""A frozen backbone runs once, and the top that is left scores as the whole module does."""

import copy
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedworth
from fedworth.scoring.inputs import Batch
from fedworth.scoring.module import backbone
from fedworth.scoring.module.splitting import CannotSplitError
from fedworth.scoring.module.top import Top
from fedworth.scoring.setup import ScoringInputs
from fedworth.valuation import make_game
from tests import federations
from tests.federations import CLASSES, FEATURES, Trained

TEST = federations.blobs(1100, seed=7)  # two batches of different sizes
COALITIONS = np.array([[1, 0, 0], [0, 1, 0], [1, 0, 1], [1, 1, 1]], dtype=bool)
WIDTH, LENGTH = 16, 6


class Net(nn.Module):
    """`base` is frozen."""

    def __init__(self, forward, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(FEATURES, WIDTH).requires_grad_(False)
        self.top, self.head, self.run = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES), forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def frozen(layer):
    return layer.requires_grad_(False)


def recorded(model, path, everything=False):
    """One round, in which three clients move whatever is trainable at random."""
    torch.manual_seed(1)
    trainable = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
    initial = {key: t for key, t in federations.snapshot(model).items() if everything or key in trainable}
    models = {
        client: {k: t + 0.2 * torch.randn_like(t) if k in trainable else t for k, t in initial.items()}
        for client in "abc"
    }
    weights = {"a": 1, "b": 1, "c": 2}
    return Trained(model, initial, [(models, weights, federations.mean(models, weights))]).record(
        path / "run"
    )


def checked_game(model, path, test=TEST, everything=False, device="cpu"):
    """The default game, once it has scored as the one that runs the whole module."""
    run = fedworth.Run(recorded(model, path, everything))
    inputs = ScoringInputs(model, test, metric="log-loss", device=device)
    quick, plain = (make_game(run, inputs, "or", "initial", plain=plain) for plain in (False, True))
    assert not isinstance(plain.scorer.model, Top)
    assert len(set(plain(COALITIONS))) == len(COALITIONS)
    np.testing.assert_allclose(quick.scores(COALITIONS), plain.scores(COALITIONS), rtol=1e-4, atol=1e-6)
    assert quick.provenance.test_sha256 == plain.provenance.test_sha256
    return quick


def residual(m, x):
    hidden = m.base(x).relu()
    return m.head(hidden + m.top(hidden).tanh())


def adds_in_place(m, x):
    hidden = m.base(x)
    hidden += m.top(hidden.sin())
    return m.head(functional.relu(hidden, inplace=True))


def changes_an_activation_later(m, x):
    hidden = m.base(x)
    first = m.top(hidden)
    hidden.mul_(-2).relu_()
    return m.head(first + hidden)


def fills_a_buffer(m, x):
    hidden, joined = m.base(x), torch.zeros(len(x), WIDTH)
    joined[:, :8] = hidden[:, :8]
    joined[:, 8:] = m.top(hidden)[:, 8:]
    return m.head(joined)


def picks_by_row(m, x):
    pairs = m.top(m.base(x)).view(x.shape[0], 2, 8)
    return m.head(pairs[torch.arange(len(x)), (x[:, 0] > 0).long()].repeat(1, 2))


def rows_within_another_axis(m, x):
    steps = m.base(torch.stack([x, -x, x * x]))
    return m.head(m.top(steps.view(-1, WIDTH)).view(3, len(x), WIDTH).mean(0))


def time_first(m, x):
    return m.head(m.top(m.base(torch.stack([x, -x]))).view(2, -1).sum(0).view(-1, WIDTH))


def writes_through_a_view(m, x):
    hidden = m.base(x)
    hidden[:, :8].add_(m.top(hidden)[:, :8])
    return m.head(hidden)


def branches_on_the_top(m, x):
    hidden = m.top(m.base(x))
    return m.head(hidden if m.top.bias[0] > m.top.bias[1] else -hidden)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 5, 4)),
        frozen(
            nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1))
        ),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 4, 2),
        nn.GroupNorm(2, 4),
        nn.Flatten(),
        nn.Linear(48, CLASSES),
    )


class KeepsItsBackboneInEvaluation(Net):
    def train(self, mode=True):
        super().train(mode)
        self.base.eval()
        return self


class Merging(nn.Linear):
    """Folds its trained change into its frozen weight when it leaves training mode."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.requires_grad_(False)
        self.change = nn.Parameter(torch.zeros(WIDTH, WIDTH))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.change.data if mode else self.change.data
        return super().train(mode)


class CachesInEvaluation(Net):
    def train(self, mode=True):
        self.scale = self.top.bias.detach().exp()
        return super().train(mode)


SPLIT = {
    "a head": lambda: Net(lambda m, x: m.head(m.base(x).relu())),
    "a residual top": lambda: Net(residual),
    "a top block": convolutional,
    "adds in place": lambda: Net(adds_in_place),
    "changes an activation later": lambda: Net(changes_an_activation_later),
    "fills a buffer": lambda: Net(fills_a_buffer),
    "picks by row": lambda: Net(picks_by_row),
    "time first": lambda: Net(time_first),
    "a frozen layer above": lambda: Net(residual, head=frozen(nn.Linear(WIDTH, CLASSES))),
    "a frozen branch beside": lambda: Net(lambda m, x: m.head(m.top(x[:, :WIDTH]) * m.base(x))),
    "a constant": lambda: Net(lambda m, x: m.head(m.base(x) + m.top(m.base.weight.sum(1)))),
    "a mask of the top's": lambda: Net(lambda m, x: torch.where((y := m.head(m.base(x))) > 0, y, y / 9)),
    "squeezes": lambda: Net(lambda m, x: m.head(m.base(x))[:, None].squeeze()),
    "changes its input": lambda: Net(lambda m, x: m.head(m.base(x.mul_(2)))),
    "NumPy below": lambda: Net(lambda m, x: m.head(torch.from_numpy(np.tanh(m.base(x).numpy())))),
    "its own train": lambda: KeepsItsBackboneInEvaluation(residual),
    "merges": lambda: Net(residual, top=Merging()),
    "recurrent": lambda: Net(
        lambda m, x: m.head(m.top(m.base(x).view(-1, 8, 2))[0].flatten(1)),
        top=nn.LSTM(2, 2, batch_first=True),
    ),
}
WHOLE = {
    "nothing frozen": lambda: Net(residual).requires_grad_(),
    "trained below": lambda: Net(lambda m, x: m.head(m.base(m.top(x))), top=nn.Linear(FEATURES, FEATURES)),
    "branches on the top": lambda: Net(branches_on_the_top),
    "writes through a view": lambda: Net(writes_through_a_view),
    "rows within another axis": lambda: Net(rows_within_another_axis),
    "random": lambda: Net(lambda m, x: m.head(functional.dropout(m.base(x), 1e-3))),
    "batch statistics below": lambda: Net(lambda m, x: m.head(m.base(x - x.mean(0)))),
    "counts the top's": lambda: Net(lambda m, x: m.head(m.base(x)) / (1 + len(m.top.bias.relu().nonzero()))),
    "NumPy above": lambda: Net(lambda m, x: m.head(torch.from_numpy(m.top(m.base(x)).numpy()))),
    "caches": lambda: CachesInEvaluation(lambda m, x: m.head(m.base(x) * m.scale)),
    "another top for a later batch": lambda: Net(lambda m, x: m.head(m.base(x)) * (1 + (len(x) == 76))),
}


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("name", SPLIT)
def test_the_top_alone_scores_as_the_whole_module(tmp_path, name, everything):
    torch.manual_seed(0)
    assert isinstance(checked_game(SPLIT[name](), tmp_path, everything=everything).scorer.model, Top)


@pytest.mark.parametrize("name", WHOLE)
def test_a_module_that_cannot_be_split_runs_whole(tmp_path, caplog, name):
    caplog.set_level("DEBUG", "fedworth")
    torch.manual_seed(0)
    assert not isinstance(checked_game(WHOLE[name](), tmp_path).scorer.model, Top)
    (reason,) = next(record.args for record in caplog.records if record.name == "fedworth")
    assert isinstance(reason.__cause__ or reason, CannotSplitError)


def texts(rows=600):
    """Only rows far into the second batch are padded."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 12, (rows, LENGTH), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (rows, 1), generator=generator)
    lengths[: rows - 50] = LENGTH
    mask = (torch.arange(LENGTH) < lengths).long()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens[:, 0] % CLASSES}


def ragged(batch):
    """A few rows at a time, each batch as long as its longest row."""
    parts = [{key: rows[start : start + 2] for key, rows in batch.items()} for start in range(0, 60, 2)]
    return [
        {k: t[:, : part["attention_mask"].sum(1).max()] if t.ndim > 1 else t for k, t in part.items()}
        for part in parts
    ]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer, norm = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), nn.LayerNorm(WIDTH)
        nn.init.normal_(norm.bias)
        self.embedding, self.encoder = (
            frozen(nn.Embedding(12, WIDTH)),
            frozen(nn.TransformerEncoder(layer, 3, norm)),
        )
        self.encoder.layers[-1].requires_grad_()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.head(hidden.mean(1))  # of the padding too, which PyTorch's fast path leaves at zero


SIZES = {"vocab_size": 12, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_labels": CLASSES, "pad_token_id": 0}


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    model = frozen(BertForSequenceClassification(BertConfig(**SIZES)))
    for part in (model.bert.encoder.layer[-1], model.classifier):
        part.requires_grad_()
    return model


def llama(task="SEQ_CLS"):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

    kind = LlamaForSequenceClassification if task == "SEQ_CLS" else LlamaForCausalLM
    config = LlamaConfig(**SIZES, initializer_range=0.3)
    return get_peft_model(kind(config), LoraConfig(task_type=task, r=2, layers_to_transform=[2]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("test", [texts(1100), ragged(texts(60))], ids=["padded", "ragged"])
@pytest.mark.parametrize("build", [Encoder, bert, llama])
def test_transformers_keep_their_masks(tmp_path, build, test):
    torch.manual_seed(0)
    scorer = checked_game(build(), tmp_path, test).scorer
    assert isinstance(scorer.model, Top)
    assert not scorer.model.prepares_for_eval
    if isinstance(test, dict):  # so that rows of different batches can be joined
        assert len({tuple(t.shape[1:] for t in batch.inputs) for batch in scorer.test.batches}) == 1


def test_a_causal_model_with_an_adapter_in_its_top_layer(tmp_path):
    torch.manual_seed(0)
    test = {key: rows for key, rows in texts(60).items() if key != "labels"}
    assert isinstance(checked_game(llama("CAUSAL_LM"), tmp_path, test).scorer.model, Top)


def test_the_backbone_sees_the_test_set_about_once(tmp_path):
    seen, model, test = [], Net(residual), federations.blobs(10_000, seed=7)
    model.base.register_forward_hook(lambda layer, given, made: seen.append(len(made)))
    result = fedworth.value(recorded(model, tmp_path), model, test)
    assert result.evaluations >= 7
    assert 10_000 < sum(seen) < 12_000


def test_a_last_batch_of_one_row_may_be_squeezed(tmp_path):
    model = Net(lambda m, x: m.head(m.base(x).squeeze()))
    assert isinstance(checked_game(model, tmp_path, federations.blobs(1025, seed=7)).scorer.model, Top)


def test_a_top_with_batch_statistics_keeps_its_batches(tmp_path):
    model = Net(lambda m, x: m.head((y := m.top(m.base(x[:, :FEATURES]))) - y.mean(0)))
    test = (
        functional.pad(TEST[0], (0, 5000)),
        TEST[1],
    )  # wide rows come in smaller batches than the top's would
    assert isinstance(checked_game(model, tmp_path, test).scorer.model, Top)


def test_a_plain_head_still_gets_the_perceptron_scorer(tmp_path):
    scorer = checked_game(SPLIT["a head"](), tmp_path).scorer
    assert (scorer.name, type(scorer.model)) == ("perceptron", Top)


def test_the_cost_is_that_of_the_top(tmp_path):
    assert checked_game(Net(residual), tmp_path).cost == 2 * WIDTH * (WIDTH + CLASSES) * len(TEST[1])


@pytest.mark.parametrize("name", ["a top block", "picks by row", "time first", "squeezes", "adds in place"])
@pytest.mark.parametrize("rows", [[1099], [5, 1050, 5, 2]])
def test_the_top_takes_any_rows_of_its_test_set(tmp_path, name, rows):
    model = SPLIT[name]()
    game = checked_game(model, tmp_path)
    top, batches = game.scorer.model, game.scorer.test.batches
    columns = [torch.cat(column)[rows] for column in zip(*(batch.inputs for batch in batches), strict=True)]
    top.load(final := game.history.run.latest())
    model.load_state_dict(final, strict=False)
    expected = model.eval()(TEST[0][rows]).view(len(rows), -1)
    for _ in range(2):
        torch.testing.assert_close(top(Batch(batches[0].inputs.holding(columns), TEST[1][rows])), expected)


def test_the_top_can_be_stacked(tmp_path):
    game = checked_game(convolutional(), tmp_path)
    top, batch, ends = game.scorer.model, game.scorer.test.batches[0].first(5), game.history.ends()
    names = {id(tensor): name for name, tensor in top.module.named_parameters()}
    module = copy.deepcopy(top.module)
    stacked = torch.func.vmap(lambda state: torch.func.functional_call(module, state, tuple(batch.inputs)))(
        {names[id(top.tensors[key])]: stack for key, stack in ends.stacked().items()}
    )
    for outputs, state in zip(stacked, ends.each(), strict=True):
        top.load(state)
        torch.testing.assert_close(outputs, top(batch))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_large_activations_go_to_disk_if_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(backbone, "KEPT_BYTES", 1000)
    scorer = checked_game(Encoder(), tmp_path / "room", ragged(texts(60))).scorer
    storages = {t.untyped_storage().data_ptr() for batch in scorer.test.batches for t in batch.inputs}
    assert (type(scorer.model), len(storages)) == (Top, 1)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1000))
    assert not isinstance(checked_game(Net(residual), tmp_path / "full").scorer.model, Top)


def test_the_identity_follows_frozen_tensors_and_a_shipped_game_is_the_same(tmp_path):
    model = Net(residual)
    game = checked_game(model, tmp_path)
    run, inputs = game.history.run, ScoringInputs(model, TEST, metric="log-loss", device="cpu")
    assert make_game(run, inputs, "or", "initial").identity() == game.identity()
    other = copy.deepcopy(model)
    other.base.weight[0, 0] += 1e-3
    assert make_game(run, replace(inputs, model=other), "or", "initial").identity() != game.identity()
    shipped = pickle.loads(pickle.dumps(game.make_spec().build))(run.path, "cpu")
    assert shipped.provenance.test_sha256 == game.provenance.test_sha256
    np.testing.assert_allclose(shipped(COALITIONS), game(COALITIONS), rtol=1e-6)


def test_solo_runs_and_trained_statistics_go_through_the_top(tmp_path, monkeypatch):
    model = Net(lambda m, x: m.head(m.norm(m.base(x))), norm=nn.BatchNorm1d(WIDTH))
    trained = federations.train(model, "abc", rounds=2)
    with fedworth.Recorder(tmp_path / "run", trained.initial) as recorder:
        for client, state in trained.rounds[0][0].items():
            recorder.add_solo(client, state, rounds=2)
        for round_ in trained.rounds:
            recorder.add_round(*round_)
    assert isinstance(federations.game(tmp_path / "run", model, TEST).scorer.model, Top)
    result = fedworth.value(tmp_path / "run", model, TEST, metric="log-loss")
    monkeypatch.setattr("fedworth.scoring.setup.without_backbone", lambda *_: None)
    assert result.values == pytest.approx(
        fedworth.value(tmp_path / "run", model, TEST, metric="log-loss").values
    )
    assert fedworth.verify(result, run=tmp_path / "run", model=model, test=TEST).rescored


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("share", [0, 0.1])
def test_the_top_runs_on_a_gpu(tmp_path, monkeypatch, share):
    monkeypatch.setattr(backbone, "_CARD_SHARE", share)
    assert isinstance(checked_game(Net(residual), tmp_path, device="cuda").scorer.model, Top)
