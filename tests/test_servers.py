import pytest
import torch

from fedworth import FedworthError, Recorder, Run
from fedworth.aggregation.check import check_aggregates
from fedworth.run.servers import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi, as_rule

RULES = [
    FedAvgM(rate=0.7, momentum=0.9),
    FedAdam(),
    FedAdam(tau=1e-9),
    FedAdam(correction="torch"),
    FedAdam(correction="none"),
    FedYogi(),
    FedYogi(tau=1e-9, beta_2=0.5),
    FedAdagrad(tau=1e-9),
]


def steps(rule, updates):
    state = None
    for count, update in enumerate(updates):
        step, state = rule.step(update, state, count)
        yield step


def record(path, rule, recorded=None, rounds=12, restart=None, tell=True, dtype=torch.float32):
    """A server that computes in `dtype`. The updates range from large to exactly nothing."""
    torch.manual_seed(0)
    model, state, count = torch.randn(2000).to(dtype), None, 0
    sizes = torch.cat([torch.logspace(-10, -1, 1800), torch.zeros(200)])
    with Recorder(path, {"w": model}, server=recorded or rule) as recorder:
        for number in range(1, rounds + 1):
            weights = {} if number == 3 else {"a": 7, "b": 11, "c": 5}
            sent = {client: (model + sizes * torch.randn(2000)).to(dtype) for client in weights}
            if number == restart:
                state, count = None, 0
            if weights:
                step, state = rule.step(sum(sent[c] * (weights[c] / 23) for c in sent) - model, state, count)
                model, count = model + step, count + 1
            models = {client: {"w": tensor} for client, tensor in sent.items()}
            recorder.add_round(models, weights, {"w": model}, fresh_server=tell and number == restart)
    return Run(path)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (FedAvg(), [3, -4]),
        (FedAvgM(rate=2, momentum=0.5), [6, -5]),
        (FedAdagrad(rate=1, tau=1), [3 / 4, -4 / 6]),
        (FedYogi(rate=1, beta_1=0.5, beta_2=0.75, tau=1), [1.5 / 2.5, -1.25 / 3.5]),
        (FedAdam(rate=1, beta_1=0, beta_2=0.75, tau=1, correction="none"), [1.2, -4 / (1 + 5.6875**0.5)]),
    ],
)
def test_steps_worked_on_paper(rule, expected):
    assert [step.item() for step in steps(rule, torch.tensor([3.0, -4.0]))] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rule", "optimizer"),
    [
        (FedAvgM(rate=0.5, momentum=0.9), lambda p: torch.optim.SGD(p, 0.5, 0.9)),
        (FedAdam(correction="torch"), lambda p: torch.optim.Adam(p, 0.1, (0.9, 0.99), 1e-3)),
        (FedAdagrad(), lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3)),
    ],
)
def test_rules_agree_with_torchs_optimisers(rule, optimizer):
    updates, model = torch.randn(6, 50, generator=torch.Generator().manual_seed(0)), torch.zeros(50)
    optimizer = optimizer([model])
    for update in updates:
        model.grad = -update
        optimizer.step()
    torch.testing.assert_close(sum(steps(rule, updates)), model)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_stacked_coalitions_step_as_they_would_alone(rule):
    updates, counts = torch.randn(3, 5), torch.tensor([[0], [4], [9]])
    alone = [rule.step(update, None, int(count))[0] for update, count in zip(updates, counts, strict=True)]
    torch.testing.assert_close(rule.step(updates, None, counts)[0], torch.stack(alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_server_that_rounds_and_restarts_passes_the_check(tmp_path, rule, dtype):
    run = record(tmp_path / "run", rule, rounds=30, restart=6, dtype=dtype)
    check_aggregates(run, ["w"])
    assert run.server == rule == as_rule(str(rule))
    assert [round_.number for round_ in run.rounds if round_.fresh_server] == [1, 6]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_rate_that_is_off_by_a_thousandth_is_refused(tmp_path, rule):
    run = record(tmp_path / "run", rule, rule.model_copy(update={"rate": rule.rate * 1.001}))
    with pytest.raises(FedworthError, match=r"in round 1.*other settings"):
        check_aggregates(run, ["w"])


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_restart_that_was_not_recorded_is_named_however_late(tmp_path, rule):
    with pytest.raises(FedworthError, match=r"in round 40.*lost its state"):
        check_aggregates(record(tmp_path / "run", rule, rounds=40, restart=40, tell=False), ["w"])


def test_the_rule_is_under_the_fingerprint(tmp_path):
    runs = [record(tmp_path / rule.name, FedAvg(), rule) for rule in (FedAvg(), FedYogi())]
    assert runs[0].fingerprint != runs[1].fingerprint
    with pytest.raises(FedworthError, match="record it as FedAvg"):
        check_aggregates(runs[1], ["w"])


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("krum", "no server rule 'krum'"),
        ("fedadam,eta=1", "cannot have eta.*settings are: rate, beta_1"),
        ("fedavgm,rate=nan", "cannot have rate"),
        ("fedyogi,beta_2=1", "less than 1"),
    ],
)
def test_a_mistyped_rule_is_refused(typed, message):
    with pytest.raises(FedworthError, match=message):
        as_rule(typed)
