"""NVFlare's real controllers on three sites that each pull a model toward a point of their own."""

import json
import platform
import time
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("nvflare")

from nvflare.apis.dxo import DataKind
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator as WeightedMean
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AlgorithmConstants
from nvflare.app_common.filters import SVTPrivacy
from nvflare.app_common.np.recipes.lr.fedavg import FedAvgLrRecipe
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.lr.fedavg import FedAvgLR
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.app_common.workflows.scaffold import Scaffold, scaffold_aggregate_fn
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_opt.pt.fedce import FedCEModelAggregator
from nvflare.app_opt.pt.fedopt import PTFedOptModelShareableGenerator as Optimiser
from nvflare.app_opt.pt.fedopt_ctl import FedOpt
from nvflare.app_opt.pt.recipes import FedOptRecipe, ScaffoldRecipe
from nvflare.app_opt.pt.recipes.fedce import FedCERecipe
from nvflare.app_opt.sklearn import KMeansFedAvgRecipe, SVMFedAvgRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from nvflare.job_config.script_runner import ScriptRunner

import fedworth
from fedworth import FedworthError, Run
from fedworth.aggregation.check import check_aggregates
from fedworth.integrations.nvflare import record, value_at_sites
from fedworth.integrations.nvflare.fedworth_restart import SOLO
from fedworth.run.servers import Other
from tests.nvflare_jobs import serve

POINTS = {"a": np.array([[4.0, 0.0]]), "b": np.array([[0.0, 4.0]]), "c": np.array([[-4.0, -4.0]])}
ROWS, GOAL = {"a": 3, "b": 2, "c": 1}, np.array([[2.0, 2.0]])
GLOBAL, DIFF = AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL, AlgorithmConstants.SCAFFOLD_CTRL_DIFF


def closeness(weights):
    return -float(np.square(weights["weight"] - GOAL).sum())


class Script:
    """Goes half of the way to its point. Like real scripts it has state: Scaffold's variate."""

    def __init__(self, site, differences=False, seen=None):
        self.site, self.differences, self.variate = site, differences, np.zeros((1, 2))
        self.seen = [] if seen is None else seen

    def __call__(self, task, model):
        start = np.asarray(model.params.get("weight", np.zeros((1, 2))))
        self.seen.append((self.site, task, model.current_round, start.tolist()))
        if task == "validate":
            return FLModel(metrics={"accuracy": closeness(model.params), "num_examples": ROWS[self.site]})
        gradient = start - POINTS[self.site]
        meta = {"NUM_STEPS_CURRENT_ROUND": ROWS[self.site], "fedce_minus_val": 0.5}
        step = -0.5 * gradient
        if GLOBAL in model.meta:
            step -= 0.5 * (model.meta[GLOBAL]["weight"] - self.variate)
            meta[DIFF], self.variate = {"weight": gradient - self.variate}, gradient
        if self.differences:
            return FLModel(ParamsType.DIFF, {"weight": step.astype(start.dtype)}, meta=meta)
        return FLModel(params={"weight": start + step}, meta=meta)


def sites(names="abc", script=Script, **options):
    return {site: partial(script, site, **options) for site in names}


class Store(ModelPersistor):
    def __init__(self, params=None):
        super().__init__()
        self.params, self.saved = params or {"weight": np.zeros((1, 2), np.float32)}, []

    def load_model(self, fl_ctx):
        return make_model_learnable(dict(self.params), {})

    def save_model(self, model, fl_ctx):
        self.saved.append({key: np.array(array) for key, array in model["weights"].items()})


def job_of(controller, params=None, **parts):
    job = FedJob()
    job.store = Store(params)
    for name, part in (parts | {"persistor": job.store}).items():
        job.to_server(part, id=name)
    job.to_server(controller)
    job.to_clients(ScriptRunner(__file__))
    return job


def linear():
    module = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(module.weight)
    return module


def momentum():
    return {"path": "torch.optim.SGD", "args": {"lr": 1.0, "momentum": 0.5}}


def halving():
    return {"path": "torch.optim.lr_scheduler.StepLR", "args": {"step_size": 1, "gamma": 0.5}}


def gathering(n=3, params=None, generator=None, **mean):
    controller = ScatterAndGather(n, 3, 0, 0, persistor_id="persistor", memory_gc_rounds=0)
    generator = generator or FullModelShareableGenerator()
    return job_of(controller, params, aggregator=WeightedMean(**mean), shareable_generator=generator)


def optimised(n=3, params=None, schedule=None):
    return gathering(n, params, Optimiser(momentum(), schedule, linear()))


class ClippedMedian(ModelAggregator):
    def reset_stats(self):
        self.steps = []

    def accept_model(self, model):
        self.steps.append(model.params["weight"].clip(-1, 1))

    def aggregate_model(self):
        return FLModel(ParamsType.DIFF, {"weight": np.median(self.steps, axis=0)})


class ByHand(ModelController):
    """Asks one site at a time, and fires none of the events of aggregation."""

    num_rounds = 3

    def run(self):
        model = self.load_model()
        for model.current_round in range(3):
            sites = self.sample_clients()
            replies = [self.send_model_and_wait(data=model, targets=[site])[0] for site in sites]
            rows = [reply.meta["NUM_STEPS_CURRENT_ROUND"] for reply in replies]
            model.params = {"weight": np.average([r.params["weight"] for r in replies], 0, rows)}
        self.save_model(model)


class OwnScaffold(FedAvg):
    def run(self):
        model = self.load_model()
        model.meta[GLOBAL] = {"weight": np.zeros((1, 2))}
        self.update_model(model, self.aggregate(self.send_model_and_wait(data=model), scaffold_aggregate_fn))


def fedavg(n=3, params=None, **options):
    return job_of(FedAvg(num_clients=n, num_rounds=3, **options), params)


# Each kind of job for n sites, whether its clients send differences, and whether it can be replayed.
KINDS = {
    "fedavg": (fedavg, False, True),
    "by hand": (lambda n: job_of(ByHand()), False, True),
    "momentum": (optimised, True, True),
    "scaffold": (lambda n: job_of(Scaffold(num_clients=n, num_rounds=3)), False, False),
    "schedule": (lambda n: optimised(n, schedule=halving()), True, False),
    "unweighted": (lambda n: gathering(n, weigh_by_local_iter=False), True, False),
    "median": (lambda n: fedavg(n, aggregator=ClippedMedian()), True, False),
    "fedopt controller": (
        lambda n: job_of(
            FedOpt(
                num_clients=n,
                num_rounds=3,
                source_model=linear(),
                optimizer_args=momentum(),
                lr_scheduler_args=halving(),
            )
        ),
        True,
        False,
    ),
}


def trained(job, scripts, folder, **options):
    assert serve(job, scripts, folder, **options) == ""
    return np.array([model["weight"] for model in job.store.saved])


@pytest.mark.filterwarnings("ignore:.*optimizer.step")
@pytest.mark.parametrize("kind", KINDS)
def test_a_solo_run_is_the_job_with_one_site_and_leaves_the_federation_as_it_was(tmp_path, kind):
    make, differences, replays = KINDS[kind]
    scripts = sites(differences=differences)
    models = trained(record(make(3), tmp_path / "run", solo=True), scripts, tmp_path)
    np.testing.assert_allclose(models, trained(make(3), scripts, tmp_path), atol=1e-6)
    run = Run(tmp_path / "run")
    assert (len(run.rounds), run.incomplete, run.why_not_replayable is None) == (3, None, replays)
    np.testing.assert_allclose(run.latest()["weight"], models[-1])
    for site in "abc":
        assert [(solo.rounds, solo.late) for solo in run.solos[site]] == [(1, False), (2, False), (3, False)]
        alone = trained(make(1), {site: scripts[site]}, tmp_path)[-1]
        np.testing.assert_allclose(run.solo_model(site)["weight"], alone, atol=1e-6)
    result = fedworth.value(run, evaluate=closeness)
    assert result.game == ("replay" if replays else "blend")
    assert min(result.values, key=result.values.get) == "c"


def test_fedce_is_recorded_with_the_weights_that_it_learnt(tmp_path):
    job = record(fedavg(aggregator=FedCEModelAggregator()), tmp_path / "run", solo=True)
    models = trained(job, sites(differences=True), tmp_path)
    run = Run(tmp_path / "run")
    step = sum(weight * POINTS[site] / 2 for site, weight in run.rounds[0].weights.items())
    np.testing.assert_allclose(models[0], step, atol=1e-6)
    np.testing.assert_allclose(run.solo_model("a")["weight"], POINTS["a"] * 7 / 8)
    assert run.server == Other()


def test_newton_steps_are_recorded_without_the_clients_models(tmp_path):
    def script(site):
        def train(_, model):
            gradient = POINTS[site].T - model.params["numpy_key"]
            return FLModel(params={"gradient": gradient, "hessian": np.eye(2)})

        return train

    job = job_of(FedAvgLR(1.0, num_clients=2, num_rounds=3), {"numpy_key": np.zeros((2, 1))})
    assert serve(record(job, tmp_path / "run", solo=True), sites("ab", script), tmp_path) == ""
    run = Run(tmp_path / "run")
    assert (len(run.rounds), run.incomplete) == (3, None)
    np.testing.assert_allclose(run.latest()["numpy_key"], GOAL.T * 7 / 8)
    np.testing.assert_allclose(run.solo_model("a")["numpy_key"], POINTS["a"].T * 7 / 8)


def recipes():
    script = {"min_clients": 2, "train_script": __file__}
    # The real one cannot be imported without TensorBoard.
    trees = type("XGBBaggingAggregator", (), {"__module__": "nvflare.app_opt.xgboost"})
    schedule = {"optimizer_args": momentum(), "lr_scheduler_args": halving()}
    return {
        "Scaffold.*solo=True": lambda: ScaffoldRecipe(model=linear(), **script),
        "FedCE.*solo=True": lambda: FedCERecipe(model=linear(), **script),
        "lr_scheduler_args.*solo=True": lambda: FedOptRecipe(model=linear(), **script, **schedule),
        "weigh_by_local_iter.*solo=True": lambda: gathering(weigh_by_local_iter=False),
        "Hessians.*solo=True": lambda: FedAvgLrRecipe(**script),
        "support vectors.*value_predictions": lambda: SVMFedAvgRecipe(**script),
        "first centres.*value_predictions": lambda: KMeansFedAvgRecipe(**script),
        "trees.*value_predictions": lambda: job_of(ScatterAndGather(), aggregator=trees()),
        "no rounds of training.*CrossSiteEval": lambda: job_of(CrossSiteEval()),
    }


@pytest.mark.parametrize("reason", recipes())
def test_a_job_that_could_not_be_valued_is_refused_on_wrapping(tmp_path, reason):
    with pytest.raises(FedworthError, match=reason):
        record(recipes()[reason](), tmp_path / "run", server="fedavg")


def test_scaffold_is_known_by_its_variates_under_any_name(tmp_path):
    seen = []
    reason = serve(record(job_of(OwnScaffold()), tmp_path / "run"), sites(seen=seen), tmp_path)
    assert "other clients' gradients. Pass solo=True" in reason
    assert (seen, (tmp_path / "run").exists()) == ([], False)


@pytest.mark.parametrize("solo", [False, True])
def test_clients_may_build_the_first_model_from_settings(tmp_path, solo):
    job = fedavg(params={"loss": "log_loss", "eta0": 0.1, "classes": [0, 1]})
    models = trained(record(job, tmp_path / "run", solo=solo), sites(), tmp_path)
    run = Run(tmp_path / "run")
    assert (len(run.rounds), run.incomplete, run.initial()["weight"].tolist()) == (3, None, [[0, 0]])
    np.testing.assert_array_equal(run.latest()["weight"], models[-1])
    check_aggregates(run, ["weight"])
    if solo:
        np.testing.assert_allclose(run.solo_model("b")["weight"], POINTS["b"] * 7 / 8)
    again = record(fedavg(params={"loss": "log_loss", "eta0": 0.1}), tmp_path / "run", resume=True)
    assert "starts with no model" in serve(again, sites(), tmp_path)


@pytest.mark.parametrize("make", [fedavg, gathering])
def test_a_site_cannot_claim_anothers_name(tmp_path, make):
    job = record(make(2), tmp_path / "run")
    trained(job, sites("ac", differences=True), tmp_path, secure=True, claims={"c": "b"})
    for round_ in Run(tmp_path / "run").rounds:
        assert (round_.weights, round_.authenticated) == ({"a": 3, "c": 1}, {"a", "c"})


def test_a_server_optimiser_resumes_from_the_checkpoint_and_a_late_joiner_from_the_start(tmp_path):
    path, seen = tmp_path / "run", []
    last = trained(record(optimised(2), path, solo=True), sites("ac", differences=True), tmp_path)[-1]
    job = record(optimised(3, {"weight": last}), path, solo=True, resume=True)
    trained(job, sites(differences=True, seen=seen), tmp_path)
    run = Run(path)
    check_aggregates(run, ["weight"])
    assert (len(run.rounds), run.why_not_replayable) == (6, None)
    assert [site for site, *_ in seen[:3]] == ["b"] * 3
    assert not any(solo.late for solo in run.solos["b"])
    alone = trained(optimised(1), sites("b", differences=True), tmp_path)[-1]
    np.testing.assert_allclose(run.solo_model("b")["weight"], alone)
    anew = record(optimised(3, {"weight": last}), tmp_path / "other")
    assert "checkpoint is lost in round 1" in serve(anew, sites(differences=True), tmp_path)


def test_a_site_trains_alone_just_before_it_is_first_sampled(tmp_path):
    class Growing(FedAvg):
        def sample_clients(self, _):
            return list("abc" if self.current_round else "ab")

    seen = []
    trained(record(job_of(Growing(num_rounds=3)), tmp_path / "run", solo=True), sites(seen=seen), tmp_path)
    run = Run(tmp_path / "run")
    assert [(solo.rounds, solo.after_round, solo.late) for solo in run.solos["c"]] == [
        (1, 1, False),
        (2, 1, False),
    ]
    assert next(start for site, _, _, start in seen if site == "c") == [[0, 0]]


def test_an_aggregator_of_ones_own_is_found_out_as_it_trains(tmp_path, caplog):
    trained(record(fedavg(aggregator=ClippedMedian()), tmp_path / "run"), sites(differences=True), tmp_path)
    assert "With solo=True, any rule can be valued" in caplog.text


def test_a_later_workflow_that_evaluates_is_no_round(tmp_path):
    class Evaluating(ModelController):
        def run(self):
            self.send_model_and_wait("validate", FLModel(params={"weight": np.ones((1, 2))}))

    job = fedavg()
    job.to_server(Evaluating())
    trained(record(job, tmp_path / "run", solo=True), sites(), tmp_path)
    assert (len(Run(tmp_path / "run").rounds), Run(tmp_path / "run").incomplete) == (3, None)


class FailsAlone(Script):
    def __call__(self, task, model):
        if self.site == "a" and np.array_equal(model.params["weight"], POINTS["a"] * 3 / 4):
            raise MemoryError
        return super().__call__(task, model)


def test_a_site_that_fails_alone_keeps_its_checkpoints_and_still_trains(tmp_path):
    models = trained(record(fedavg(), tmp_path / "run", solo=True), sites(script=FailsAlone), tmp_path)
    np.testing.assert_allclose(models, trained(fedavg(), sites(), tmp_path))
    run = Run(tmp_path / "run")
    assert [run.solos[site][-1].rounds for site in "abc"] == [2, 3, 3]
    assert (len(run.rounds), run.incomplete) == (3, None)


def test_solo_runs_go_on_after_a_restart(tmp_path):
    with fedworth.Recorder(tmp_path / "run", Store().params) as recorder:
        recorder.add_solo("a", {"weight": POINTS["a"] * 3 / 4}, rounds=2)
    seen = []
    trained(record(fedavg(), tmp_path / "run", solo=True, resume=True), sites(seen=seen), tmp_path)
    assert [sum(site == name for site, *_ in seen) for name in "abc"] == [4, 6, 6]
    np.testing.assert_allclose(Run(tmp_path / "run").solo_model("a")["weight"], POINTS["a"] * 7 / 8)


def test_a_solo_reply_that_timed_out_is_kept_out_of_the_round(tmp_path):
    class Slow(Script):
        def __call__(self, task, model):
            if self.site == "a" and not self.seen:
                time.sleep(2.3)  # both tries of its solo run, and the start of round 1
            return super().__call__(task, model)

    class Trusting(WeightedMean):
        def accept(self, shareable, fl_ctx):
            accepted.append(shareable.get_cookie(SOLO))
            return super().accept(shareable, fl_ctx)

    controller, accepted = ScatterAndGather(1, 1, train_timeout=1, persistor_id="persistor"), []
    job = job_of(controller, aggregator=Trusting(), shareable_generator=FullModelShareableGenerator())
    scripts = sites("a", Slow, differences=True, seen=[])
    trained(record(job, tmp_path / "run", solo=True), scripts, tmp_path)
    assert (accepted, Run(tmp_path / "run").solos) == ([None], {})


def test_solo_runs_are_refused_where_a_clients_state_would_carry_over(tmp_path):
    class Trainer(Executor):
        def execute(self, *_):
            raise NotImplementedError

    job = FedJob()
    job.to_server(FedAvg())
    job.to_clients(Trainer())
    with pytest.raises(FedworthError, match="cannot restart this Trainer"):
        record(job, tmp_path / "run", solo=True)
    job = record(fedavg(), tmp_path / "run", solo=True)
    assert "Nothing restarts" in serve(job, sites(), tmp_path, restarts=False)
    assert not Run(tmp_path / "run").rounds


class Rounding(DXOFilter):
    def __init__(self, digits):
        super().__init__([DataKind.WEIGHTS], None)
        self.digits = digits

    def process_dxo(self, dxo, shareable, fl_ctx):
        if self.digits is not None:
            dxo.data = {key: array.round(self.digits) for key, array in dxo.data.items()}
        return dxo


def filtered(outgoing):
    job = fedavg(params={"weight": np.full((1, 2), 0.123)})
    job.to_server(outgoing, filter_type=FilterType.TASK_DATA, tasks=["train"])
    return job


def test_a_filter_that_changes_the_model_on_its_way_out_rules_out_replay(tmp_path):
    job = record(filtered(Rounding(1)), tmp_path / "refused")
    assert "another model than the server's. Pass solo=True" in serve(job, sites(), tmp_path)
    assert not Run(tmp_path / "refused").rounds
    for name, digits, game in [("changed", 1, "blend"), ("untouched", None, "replay")]:
        trained(record(filtered(Rounding(digits)), tmp_path / name, solo=True), sites(), tmp_path)
        assert fedworth.value(tmp_path / name, evaluate=closeness).game == game


def test_solo_runs_under_the_servers_noise_need_consent(tmp_path):
    with pytest.raises(FedworthError, match="reveal_solo_models=True"):
        record(filtered(SVTPrivacy()), tmp_path / "run", solo=True)
    record(filtered(SVTPrivacy()), tmp_path / "run", solo=True, reveal_solo_models=True)


def test_paths_are_read_on_the_server(tmp_path, monkeypatch):
    home, relative = record(fedavg(), "~/run"), record(fedavg(), "run")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(platform, "node", lambda: "the-server")
    trained(home, sites(), tmp_path)
    assert len(Run(tmp_path / "run").rounds) == 3
    assert "the server runs on the-server" in serve(relative, sites(), tmp_path)


def test_the_sites_need_one_file_and_no_fedworth(tmp_path):
    job = FedJob("job")
    job.to_server(FedAvg())
    (tmp_path / "client.py").touch()
    job.to(ScriptRunner(str(tmp_path / "client.py")), "a")
    record(job, tmp_path / "run", solo=True).export_job(str(tmp_path / "jobs"))
    app = tmp_path / "jobs" / "job" / "app_a"
    config = json.loads((app / "config" / "config_fed_client.json").read_text())
    assert [part["path"] for part in config["components"]] == ["fedworth_restart.ScriptRestarter"]
    assert "from fedworth" not in (app / "custom" / "fedworth_restart.py").read_text()


def at_sites(job, folder, out="result.json", **options):
    options = {"metric": "accuracy", "share_models": True} | options
    return value_at_sites(job, folder / "run", folder / out, **options)


def test_the_sites_scores_give_the_values_of_a_central_test(tmp_path):
    policy, seen = fedworth.Policy(seed=3, roster={"a": "ab", "b": "ab", "c": "c"}), []
    job = at_sites(record(fedavg(), tmp_path / "run", policy=policy), tmp_path, policy=policy)
    trained(job, sites(seen=seen), tmp_path)
    result = fedworth.Result.load(tmp_path / "result.json")
    assert result.values == pytest.approx(
        fedworth.value(tmp_path / "run", evaluate=closeness, policy=policy).values
    )
    assert (result.policy.sha256, result.test_rows) == (policy.sha256, 6)
    assert {number for _, task, number, _ in seen if task == "validate"} == {2}

    seen.clear()
    later = at_sites(fedavg(), tmp_path, "later.json", train=False, without_sites="c", rows={"a": 5, "b": 5})
    trained(later, sites(seen=seen), tmp_path)
    assert {(site, task) for site, task, *_ in seen} == {("a", "validate"), ("b", "validate")}
    assert fedworth.Result.load(tmp_path / "later.json").test_rows == 10


class Partial(Script):
    """The site `c` marks up whatever lies toward its own point."""

    def __call__(self, task, model):
        reply = super().__call__(task, model)
        if task == "validate" and self.site == "c":
            reply.metrics["accuracy"] += 5 * (model.params["weight"] * POINTS["c"]).sum().clip(0)
        return reply


def test_a_site_that_favours_its_owner_raises_a_sign(tmp_path):
    job = at_sites(record(fedavg(), tmp_path / "run", solo=True), tmp_path)
    trained(job, sites(script=Partial), tmp_path)
    signs = fedworth.Result.load(tmp_path / "result.json").signs
    assert [sign.client for sign in signs if sign.kind == "site-bias"] == ["c"]


class NeverBranches(Script):
    def __call__(self, task, model):
        reply = super().__call__("train", model)
        reply.metrics = {"accuracy": closeness(model.params)}
        return reply


def test_a_script_that_trains_when_asked_to_evaluate_must_be_vouched_for(tmp_path):
    job = at_sites(record(fedavg(), tmp_path / "run"), tmp_path)
    assert "flare.is_evaluate()" in serve(job, sites(script=NeverBranches), tmp_path)
    later = at_sites(fedavg(), tmp_path, train=False, scored_before_training=True)
    trained(later, sites(script=NeverBranches), tmp_path)
    result = fedworth.Result.load(tmp_path / "result.json")
    assert result.values == pytest.approx(fedworth.value(tmp_path / "run", evaluate=closeness).values)
    assert result.test_rows is None


def test_mistakes_in_scoring_show_before_training(tmp_path):
    for options, reason in [
        ({"share_models": False}, "share_models=True"),
        ({"metric": "score"}, "higher_is_better"),
        ({"buget": 5}, "no option 'buget'"),
        ({"policy": fedworth.Policy(seed=1), "seed": 2}, "policy's seed"),
    ]:
        with pytest.raises(FedworthError, match=reason):
            at_sites(fedavg(), tmp_path, **options)
    seen = []
    assert str(tmp_path / "run") in serve(at_sites(fedavg(), tmp_path), sites(seen=seen), tmp_path)
    (tmp_path / "result.json").touch()
    job = at_sites(record(fedavg(), tmp_path / "run"), tmp_path)
    assert "already exists" in serve(job, sites(seen=seen), tmp_path)
    assert seen == []
