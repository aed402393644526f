import numpy as np
import pytest

import fedworth

STEPS = {"a": [4.0, 0.0], "twin": [4.0, 0.0], "b": [0.0, 4.0], "c": [-4.0, 8.0]}


def score(weights):
    return float(np.tanh(weights["w"] / 4).sum())


@pytest.fixture
def run(tmp_path):
    """Two members send the same model, and each member's solo model is the one that it sent."""
    models = {client: {"w": np.array(step)} for client, step in STEPS.items()}
    with fedworth.Recorder(tmp_path / "run", {"w": np.zeros(2)}) as recorder:
        for client, model in models.items():
            recorder.add_solo(client, model, rounds=1)
        recorder.add_round(models, dict.fromkeys(models, 1), {"w": np.mean(list(STEPS.values()), axis=0)})
    return tmp_path / "run"


@pytest.mark.parametrize("game", ["replay", "blend", "or", "mr"])
@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_no_model_is_sent_twice(run, game, batch_size):
    batches = []

    def evaluate(models):
        batches.append([tuple(weights["w"]) for weights in models])
        return list(map(score, models))

    evaluate.batch_size = batch_size
    result = fedworth.value(run, evaluate=evaluate, game=game)
    sent = [model for batch in batches for model in batch]
    assert len(sent) == len(set(sent)) < result.evaluations
    assert all(0 < len(batch) <= batch_size for batch in batches)
    assert result.values["a"] == pytest.approx(result.values["twin"])


def test_coalitions_that_share_a_model_each_get_its_score(run):
    steps = np.array([STEPS[client] for client in fedworth.Run(run).clients])

    def utility(coalitions):
        return [score({"w": steps[members].sum(axis=0) / max(1, members.sum())}) for members in coalitions]

    assert fedworth.value(run, evaluate=score, game="or").utilities == pytest.approx(
        fedworth.shapley(utility, len(steps)).utilities
    )
