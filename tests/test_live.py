"""What Flower and NVFlare share: consent, solo runs, a wrong rule, and scoring at the sites."""

import logging

import pytest
import torch

import fedworth
from fedworth import FedworthError, Run
from fedworth.integrations.at_sites import direction, value_by_asking
from fedworth.integrations.live import NOISY, ROBUST, LiveRecording, NoReplay, rule_to_record
from fedworth.integrations.solo_runs import train_alone
from fedworth.run.servers import FedAvg, FedAvgM, Other

STEPS = {"a": 1.0, "b": 2.0, "c": 6.0}


def begun(path, rule=None, resume=False, solo=True, **terms):
    recording = LiveRecording(path, rule or FedAvg(), resume, None, logging.getLogger(), solo=solo, **terms)
    recording.begin(Run(path).latest() if resume else {"w": torch.zeros(1)})
    return recording


def train(number, models):
    return {client: {"w": model["w"] + STEPS[client]} for client, model in models.items()}


def add_round(recording, combine=torch.mean):
    models = train(0, dict.fromkeys(STEPS, recording.model))
    aggregate = {"w": combine(torch.cat([model["w"] for model in models.values()]))[None]}
    recording.add_round(models, dict.fromkeys(STEPS, 1), aggregate, [], False)


def test_a_rule_without_replay_needs_solo_runs_and_privacy_needs_consent():
    median, noise = NoReplay("FedMedian", ROBUST), NoReplay("Noise", NOISY)
    assert rule_to_record(FedAvg(), [], None, False, False) == FedAvg()
    assert rule_to_record(FedAvg(), [median], "fedavg", True, False) == Other()
    assert rule_to_record(FedAvg(), [noise], None, True, True) == Other()
    for obstacles, server in (([median], None), ([], "other")):
        with pytest.raises(FedworthError, match="solo=True"):
            rule_to_record(FedAvg(), obstacles, server, False, True)
    with pytest.raises(FedworthError, match="reveal_solo_models=True"):
        rule_to_record(FedAvg(), [median, noise], None, True, False)


def test_a_solo_run_follows_the_servers_rule(tmp_path):
    train_alone(begun(tmp_path, FedAvgM(momentum=0.5), columns=["x"]), ["b"], 3, train)
    run = Run(tmp_path)
    assert [run.solo_checkpoint("b", solo.rounds)["w"].item() for solo in run.solos["b"]] == [2, 5, 8.5]
    assert run.columns == ("x",)


def test_solo_runs_resume_and_outlive_a_client(tmp_path, caplog):
    asked = []

    def killed(number, models):
        if number == 4:
            raise KeyboardInterrupt
        return train(number, models)

    def flaky(number, models):
        asked.append(number)
        once = {"b": ValueError("busy")} if asked == [3] else {}
        return train(number, models) | once | ({"c": {"w": torch.tensor([torch.nan])}} if number == 4 else {})

    with pytest.raises(KeyboardInterrupt):
        train_alone(begun(tmp_path), STEPS, 5, killed)
    recording = begun(tmp_path, resume=True)
    train_alone(recording, STEPS, 5, flaky)
    add_round(recording)
    train_alone(recording, STEPS, 9, flaky)  # all have seen a global model by now
    run = Run(tmp_path)
    last = {client: solos[-1].rounds for client, solos in run.solos.items()}
    assert (last, asked, run.incomplete) == ({"a": 5, "b": 5, "c": 3}, [3, 3, 4, 4, 5], None)
    assert [run.solo_checkpoint(*each)["w"].item() for each in last.items()] == [5, 10, 18]
    assert "SOLO RUN OF 'c' ENDS after 3 of 5" in caplog.text


@pytest.mark.parametrize("departs", [1, 4])
def test_a_server_that_departs_from_its_rule_is_valued_from_solo_runs(tmp_path, caplog, departs):
    recording = begun(tmp_path)
    train_alone(recording, STEPS, 4, train)
    for number in range(1, 5):
        add_round(recording, torch.median if number >= departs else torch.mean)
        assert ("solo runs alone" in caplog.text) == (number >= departs)
    assert Run(tmp_path).why_not_replayable.endswith(f"round {departs}")
    result = fedworth.value(tmp_path, evaluate=lambda weights: weights["w"].item())
    assert (result.game, result.alone) == ("blend", {"a": 4, "b": 8, "c": 24})


def test_sites_score_shuffled_batches_and_only_with_consent(tmp_path):
    add_round(begun(tmp_path, solo=False))
    batches = []

    def ask(models):
        batches.append(tuple(model["w"].item() for model in models))
        return [{"a": (-score, 10), "b": (-3 * score, 10)} for score in batches[-1]]

    with pytest.raises(FedworthError, match="share_models=True"):
        value_by_asking(tmp_path, ask, metric="loss", share_models=False)
    assert not batches
    expected = fedworth.value(tmp_path, evaluate=lambda weights: 2 * weights["w"].item())
    result = value_by_asking(tmp_path, ask, metric="eval_loss", share_models=True)
    assert result.values == pytest.approx(expected.values)
    assert (result.metric, max(map(len, batches)) > 2) == ("eval-loss", True)
    for _ in range(30):
        value_by_asking(tmp_path, ask, metric="loss", share_models=True)
    assert {(0, 3), (3, 0)} <= set(batches)


def test_the_direction_of_a_metric_is_never_guessed():
    assert [direction(name, None) for name in ("eval_acc", "val/Dice", "test_loss", "RMSE")] == [1, 1, 0, 0]
    for name in ("score", "dice_loss", "neg_log_loss"):
        with pytest.raises(FedworthError, match="higher_is_better"):
            direction(name, None)
