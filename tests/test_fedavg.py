import pytest
import torch

import fedworth
from fedworth import FedworthError
from tests.federations import TEST, Trained, mean


def _each(function):
    return lambda before, models, weights: {
        k: function(before[k], t) for k, t in mean(models, weights).items()
    }


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (_each(lambda before, mean_: before + 0.5 * (mean_ - before)), "0.5 times the mean update"),
        (_each(lambda before, mean_: before + 0.01 * (mean_ - before).sign()), "adaptive optimiser"),
        (_each(lambda before, mean_: mean_ + 1e-4 * torch.randn_like(mean_)), "added noise"),
        (_each(lambda before, mean_: before), "from before the round"),
        (_each(lambda before, mean_: before + mean_), "updates were recorded in place"),
        (
            lambda before, models, weights: mean(models, dict.fromkeys(models, 1)),
            "weighted the clients equally",
        ),
        (lambda before, models, weights: models["b"], "Krum"),
    ],
)
def test_another_rule_is_stored_then_refused_with_its_round_and_cause(trained, tmp_path, rule, cause):
    first, (models, weights, _) = trained.rounds[:2]
    rounds = [first, (models, weights, rule(first[2], models, weights))]
    run = Trained(trained.model, trained.initial, rounds).record(tmp_path / "run")
    with pytest.raises(FedworthError, match=f"not FedAvg: in round 2.*{cause}"):
        fedworth.value(run, trained.model, TEST)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_server_may_round_in_its_own_dtype(trained, tmp_path, dtype):
    def cast(state):
        return {key: tensor.to(dtype) for key, tensor in state.items()}

    rounds = []
    for models, weights, _ in trained.rounds:
        sent, total = {client: cast(state) for client, state in models.items()}, sum(weights.values())
        rounds.append(
            (sent, weights, {k: sum(sent[c][k] * (weights[c] / total) for c in sent) for k in sent["a"]})
        )
    run = Trained(trained.model, cast(trained.initial), rounds).record(tmp_path / "run")
    result = fedworth.value(run, trained.model, TEST)
    assert result.everyone == pytest.approx(trained.accuracy(rounds[-1][2]))
