"""A run that is read from its files, against the same run in memory."""

import errno
import io
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedworth
from fedworth.aggregation import check
from fedworth.games import server_replay
from fedworth.run import places
from fedworth.run.manifest import round_file
from fedworth.run.reader import Round, Step
from fedworth.run.servers import FedAvg, FedAvgM
from fedworth.simulation import Federation, Training
from fedworth.updates import ModelBatch, batch, matrix, stored
from fedworth.updates.recorded import RecordedUpdates
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST

COALITIONS = np.array([[number >> place & 1 for place in range(4)] for number in range(16)], dtype=bool)
META = torch.device("meta")


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, CLASSES))


def simulated(path, server="fedavg", rounds=4, turnout=0.7):
    clients = {client: federations.skewed(place) for place, client in enumerate("abcd")}
    training = Training(rounds=rounds, epochs=1, batch=40, rate=0.1, server=server, turnout=turnout)
    return Federation(normed(), clients, TEST, training, device="cpu").record(path, solo=False)


def losses(run, game):
    return federations.game(run, normed(), name=game, metric="log-loss")(COALITIONS)


def stream(monkeypatch):
    """In blocks that cut through the tensors."""
    monkeypatch.setattr(matrix, "IN_MEMORY_BYTES", 0)
    for module in (stored, server_replay):
        monkeypatch.setattr(module, "_NARROWEST", 100)
        monkeypatch.setattr(module, "_WIDEST", 100)


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("streaming") / "run", turnout=1)


@pytest.fixture
def temporary_files(monkeypatch):
    """Those that were made, in a folder that passes for a disk."""
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: made.append(make(**how)) or made[-1])
    monkeypatch.setattr(stored, "_is_in_memory", lambda _: False)
    return made


@pytest.mark.parametrize("game", ["replay", "or", "mr"])
@pytest.mark.parametrize("server", ["fedavg", "fedavgm,momentum=0.6", "fedadam,rate=0.02"])
def test_blocks_and_groups_change_nothing_under_any_server(tmp_path, monkeypatch, game, server):
    run = simulated(tmp_path / "run", server)
    expected = losses(run, game)
    stream(monkeypatch)
    monkeypatch.setattr(server_replay, "HELD_NUMBERS", 5000)
    monkeypatch.setattr(places, "_MOST_OPEN", 2)
    assert losses(run, game) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("game", ["replay", "or"])
def test_momentum_on_coefficients_is_momentum_on_parameters(tmp_path, monkeypatch, game):
    run = simulated(tmp_path / "run", "fedavgm,momentum=0.8,rate=0.7")
    assert federations.game(run, normed(), name=game).servers.matrix.parameters < 30
    expected = losses(run, game)
    monkeypatch.setattr(FedAvgM, "is_linear", False)
    assert federations.game(run, normed(), name=game).servers.matrix.parameters > 300
    assert losses(run, game) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("game", ["replay", "or", "mr"])
def test_an_adaptive_server_holds_few_models_at_once(tmp_path, monkeypatch, game):
    run, held, blank = simulated(tmp_path / "run", "fedyogi"), [], matrix.UpdateMatrix.blank
    stream(monkeypatch)
    monkeypatch.setattr(server_replay, "HELD_NUMBERS", 3000)
    monkeypatch.setattr(
        matrix.UpdateMatrix,
        "blank",
        lambda self, rows: held.append(rows * self.parameters) or blank(self, rows),
    )
    losses(run, game)
    assert 0 < max(held) <= 3000 / 2


@pytest.mark.parametrize(("game", "server"), [("mr", "fedavg"), ("gtg", "fedavg"), ("mr", "fedadam")])
def test_a_round_costs_as_many_opens_in_a_long_run_as_in_a_short_one(tmp_path, monkeypatch, game, server):
    runs = {rounds: simulated(tmp_path / str(rounds), server, rounds, turnout=1) for rounds in (4, 16)}
    stream(monkeypatch)
    opened, for_each_round = [], {}
    monkeypatch.setattr(places, "FileIO", lambda path: opened.append(path) or io.FileIO(path))
    for rounds, run in runs.items():
        opened.clear()
        fedworth.value(run, normed(), game=game)
        for_each_round[rounds] = len(opened) / rounds
    assert 0 < for_each_round[16] <= 1.1 * for_each_round[4]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "altered"),
        (lambda path: os.truncate(path, 99), "truncated"),
        (Path.unlink, "missing"),
    ],
)
def test_a_file_that_changes_after_its_hash_was_checked_is_refused(tmp_path, monkeypatch, damage, message):
    stream(monkeypatch)
    run = simulated(tmp_path / "run")
    game = federations.game(run, normed())
    damage(run.path / round_file(2))
    with pytest.raises(fedworth.FedworthError, match=message):
        game(COALITIONS)


def test_a_file_that_changes_during_a_pass_is_refused_but_one_that_is_touched_is_not(tmp_path):
    run = simulated(tmp_path / "run")
    updates = RecordedUpdates(run, ["0.weight", "3.weight"], torch.float32)
    os.utime(run.path / round_file(1), (9, 9))
    blocks = updates.blocks(list(updates.shapes))
    next(blocks)
    flip_last_byte(run.path / round_file(1))
    with pytest.raises(fedworth.FedworthError, match="altered"):
        list(blocks)


def test_rows_are_the_changes_of_tensors_of_any_type_and_of_those_left_out(tmp_path):
    initial = {"w": torch.tensor([1.0, 2.0], dtype=torch.bfloat16), "b": torch.tensor(4.0)}
    with fedworth.Recorder(tmp_path / "run", initial) as recorder:
        recorder.add_round({"a": {"w": torch.tensor([2.0, 4.0])}}, {"a": 1}, {"w": torch.tensor([2.0, 4.0])})
        recorder.add_round({"a": {"b": torch.tensor(7.0)}}, {"a": 1}, {"b": torch.tensor(7.0)})
    updates = RecordedUpdates(fedworth.Run(tmp_path / "run"), ["w", "b"], torch.float64)
    for source in (updates, updates.loaded()):
        rows = source.combine(torch.eye(5), ["w", "b"])
        assert rows["w"].tolist() == [[1, 2], [1, 2], [1, 2], [0, 0], [0, 0]]
        assert rows["b"].tolist() == [4, 0, 0, 3, 3]
        assert source.combine(torch.eye(5)[4:], ["b"])["b"].tolist() == [3]


@pytest.mark.skipif(os.name != "posix", reason="looks at the file's links and mode")
def test_a_copy_of_updates_is_private_and_has_no_name(plain_run, monkeypatch, temporary_files):
    expected = losses(plain_run, "or")
    stream(monkeypatch)
    game = federations.game(plain_run, normed(), name="or", metric="log-loss")
    [facts] = (os.fstat(file.fileno()) for file in temporary_files)
    assert (facts.st_nlink, facts.st_mode & 0o077) == (0, 0)
    assert facts.st_size
    assert game(COALITIONS) == pytest.approx(expected, abs=1e-6)


class FullDisk(io.FileIO):
    def write(self, _):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("trouble", ["nearly full", "fills up", "missing", "in memory"])
def test_a_temporary_folder_is_not_needed(plain_run, tmp_path, monkeypatch, temporary_files, trouble):
    expected = losses(plain_run, "or")
    stream(monkeypatch)
    monkeypatch.setattr(
        *{
            "nearly full": (shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000)),
            "fills up": (tempfile, "TemporaryFile", lambda **_: FullDisk(tmp_path / "file", "w+")),
            "missing": (tempfile, "tempdir", str(tmp_path / "missing")),
            "in memory": (stored, "_is_in_memory", lambda _: True),
        }[trouble]
    )
    game = federations.game(plain_run, normed(), name="or", metric="log-loss")
    assert not isinstance(game._matrix, stored.StoredMatrix)
    assert all(file.closed for file in temporary_files)
    assert game(COALITIONS) == pytest.approx(expected, abs=1e-6)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_a_file_in_memory_is_told_from_one_on_a_disk():
    with io.FileIO(os.memfd_create("test")) as file:
        assert stored._is_in_memory(file)


def replayed(run):
    return federations.game(run, normed()).models(torch.from_numpy(COALITIONS[1:]))


@pytest.mark.parametrize("has_room", [True, False])
def test_models_that_go_through_a_file_are_the_same(plain_run, monkeypatch, temporary_files, has_room):
    expected = replayed(plain_run).stacked()
    stream(monkeypatch)
    models, passes, blocks = replayed(plain_run), [], RecordedUpdates.blocks
    monkeypatch.setattr(batch, "HELD_NUMBERS", models.matrix.parameters)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=has_room * 2**40))
    monkeypatch.setattr(models.matrix, "blocks", lambda *how: passes.append(1) or blocks(models.matrix, *how))
    states = list(models.each())
    assert len(passes) == (2 if has_room else 15)
    assert all(file.closed for file in temporary_files)
    for key, stack in expected.items():
        torch.testing.assert_close(torch.stack([state[key] for state in states]), stack)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_matrix_is_moved_to_a_device_once_if_it_fits(plain_run, monkeypatch, has_room):
    models, moves, filled = replayed(plain_run), [], matrix.UpdateMatrix._filled
    monkeypatch.setattr(matrix, "spare_bytes", lambda _: has_room * 2**30)
    monkeypatch.setattr(matrix.UpdateMatrix, "_filled", lambda *pair: moves.append(pair[0]) or filled(*pair))
    for group in (models[:5], models[5:]):
        assert {tensor.device for state in group.each(META) for tensor in state.values()} == {META}
    assert moves.count(models.matrix) == has_room
    assert models.matrix.on(META).device == (META if has_room else matrix.CPU)


def test_no_models_are_none():
    models = ModelBatch(matrix.InMemoryMatrix(1, {"w": torch.ones(1, 3)}, torch.float32), torch.ones(0, 1))
    assert not list(models.each())


@pytest.mark.parametrize("scale", [1e-38, 1e-3, 1, 1e37])
@pytest.mark.parametrize("clients", [2, 30])
def test_sifting_in_float32_passes_only_what_float64_passes(monkeypatch, scale, clients):
    generator = torch.Generator().manual_seed(0)
    before, *changes = scale * torch.randn(1 + clients, 300, generator=generator)
    sent, weights = [before + 0.1 * change for change in changes], torch.rand(clients, generator=generator)
    mean = weights.double() @ torch.stack(sent).double() / weights.double().sum()
    # From well within the slack to well beyond it.
    after = (mean * (1 + (clients + 8) * 1.2e-7 * torch.linspace(0, 3, 300).double())).float()
    step = Step(Round(1, dict(enumerate(weights.tolist()))), "w", before, sent, after)

    def verdicts(least_columns):
        monkeypatch.setattr(check, "_WORTH_SIFTING", least_columns)
        columns = (
            replace(step, before=before[at], sent=[model[at] for model in sent], after=after[at])
            for at in range(300)
        )
        return [check._Server(FedAvg()).follows(column) for column in columns]

    sifted = verdicts(0)
    assert sifted == verdicts(2)
    assert 0 < sum(sifted) < 300
