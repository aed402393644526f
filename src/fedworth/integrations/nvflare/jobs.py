"""Adding fedworth to a job that is written in Python."""

import importlib.util
import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nvflare.app_common.app_constant import AppConstants

from fedworth.errors import FedworthError, refusing, whole_number
from fedworth.files import PathLike
from fedworth.integrations.at_sites import check_consent
from fedworth.integrations.live import rule_to_record
from fedworth.integrations.nvflare import fedworth_restart
from fedworth.integrations.nvflare.component import RunRecorder
from fedworth.integrations.nvflare.paths import for_server
from fedworth.integrations.nvflare.rules import kinds, survey
from fedworth.integrations.nvflare.scoring import SiteScoring
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.settling import settled_terms
from fedworth.run.servers import ServerRule, as_rule
from fedworth.run.validation import checked_terms
from fedworth.valuation import value


def record[Job](
    job: Job,
    path: PathLike,
    *,
    solo: bool = False,
    reveal_solo_models: bool = False,
    resume: bool = False,
    server: ServerRule | str | None = None,
    policy: PolicyChoice = None,
    columns: Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
) -> Job:
    """Have the server of a job record each round. Call it last, when the job is otherwise whole.

    Args:
        job: A Recipe or a FedJob.
        path: The run's folder on the server. A relative one holds only for a server on this machine.
        solo: Have each site train alone first, so that the run can be valued under any server rule.
        reveal_solo_models: The members' consent to solo runs, where the server adds noise.
        resume: Continue the run in `path`.
        server: The rule of a controller of your own. NVFlare's are recognised.
        policy: The policy agreed before training, its file or its hash.
        columns: The names of the model's inputs, in order.
        classes: The names of its outputs, in order.

    Returns:
        `job`.

    Example:
        >>> record(recipe, "/srv/runs/spring", solo=True).execute(env)  # doctest: +SKIP
    """
    inner = _fed_job(job)
    parts, outgoing = [], []
    if app := inner._deploy_map.get("server"):
        config = app.app_config
        parts = [*config.components.values(), *(workflow.controller for workflow in config.workflows)]
        outgoing = [f for tasks, chain in config.task_data_filters if "train" in tasks for f in chain]
    rule_to_record(*survey(parts, outgoing), server, solo, reveal_solo_models)
    terms = checked_terms(server, policy, columns, classes)
    names = [None if given is None else list(given) for given in (terms.columns, terms.classes)]
    place, host = for_server(path)
    rule = None if server is None else str(as_rule(server))
    if solo:
        _add_restarter(job, inner)
    recorder = RunRecorder(
        place, resume, rule, terms.policy, solo, reveal_solo_models, names[0], names[1], host
    )
    _add_to_server(inner, recorder, "fedworth")
    return job


def value_at_sites[Job](
    job: Job,
    run: PathLike,
    out: PathLike,
    *,
    metric: str,
    share_models: bool = False,
    higher_is_better: bool | None = None,
    rows: str | Mapping[str, float] | None = None,
    train: bool = True,
    scored_before_training: bool = False,
    timeout: int = 3600,
    **options: Any,
) -> Job:
    """End a job by valuing a run on its sites' own test data, with their own evaluation code.

    Args:
        job: A Recipe or a FedJob.
        run: The run's folder on the server.
        out: The file on the server for the result.
        metric: What the sites call their score, as in "accuracy".
        share_models: The members' consent: each site is sent the other members' models.
        higher_is_better: Needed only where the metric's name does not tell.
        rows: Each site's test rows, or the metric that holds them. By default "num_examples" if the
            sites report it, and otherwise they count equally.
        train: False drops the job's other workflows, to value a run that exists already.
        scored_before_training: Accept a script that trains on every task. Its metrics must be
            those of the model that it received.
        timeout: The seconds to wait for each batch of models.
        **options: `batch_size`, and those of `fedworth.value`, such as `policy` and `without_sites`.

    Returns:
        `job`.

    Example:
        >>> value_at_sites(recipe, run, "~/result.json", metric="f1", share_models=True)  # doctest: +SKIP
    """
    check_consent(share_models)
    inner = _fed_job(job)
    (run, run_host), (out, out_host) = for_server(run), for_server(out)
    scoring = SiteScoring(
        *(run, out, metric, share_models, higher_is_better),
        rows=rows if rows is None or isinstance(rows, str) else {str(s): float(rows[s]) for s in rows},
        scored_before_training=scored_before_training,
        timeout=whole_number("timeout", timeout, 1),
        options=_as_data(options, metric),
        host=run_host or out_host,
    )
    if not train and (app := inner._deploy_map.get("server")):
        if any(isinstance(part, RunRecorder) for part in app.app_config.components.values()):
            raise FedworthError("A job with train=False has nothing to record. Leave `record` out of it.")
        app.app_config.workflows.clear()
    _add_to_server(inner, scoring, "fedworth_scoring")
    return job


def _fed_job(job: Any) -> Any:
    inner = getattr(job, "_job", job)  # a Recipe has no public way to take a component
    if not hasattr(inner, "to_server"):
        raise FedworthError(f"Expected an NVFlare Recipe or FedJob, not this {type(job).__name__}.")
    return inner


def _add_to_server(job: Any, part: Any, name: str) -> None:
    # Otherwise NVFlare copies a part of fedworth into the job, as if it were the user's code.
    job.set_app_packages([*job.job.app_packages, "fedworth"])
    job.to_server(part, id=name)


def _add_restarter(job: Any, inner: Any) -> None:
    if hasattr(job, "_ensure_client_apps_prepared"):
        job._ensure_client_apps_prepared()
    apps = {site: app for site, app in inner._deploy_map.items() if site != "server"}
    if not apps:
        raise FedworthError("This job has no clients yet. Add them before you call record(..., solo=True).")
    for entry in (entry for app in apps.values() for entry in app.app_config.executors):
        is_script = (
            "ClientAPIExecutor" in kinds(entry.executor) and entry.executor._execution_mode != "attach"
        )
        if not is_script and {"*", AppConstants.TASK_TRAIN} & set(entry.tasks):
            raise FedworthError(
                f"fedworth cannot restart this {type(entry.executor).__name__}, so its state would carry "
                "over from a solo run into the federation. Run the clients' script with a ScriptRunner."
            )
    # Under a name outside the package, NVFlare puts the file into the job, and the sites need no fedworth.
    spec = importlib.util.spec_from_file_location("fedworth_restart", fedworth_restart.__file__)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for site in apps:
        inner.to(module.ScriptRestarter(), site, id="fedworth_restart")


def _as_data(options: dict[str, Any], metric: str) -> dict[str, Any]:
    """A job's configuration is JSON, and a slip in it should show before the job has trained."""
    known = inspect.signature(value).parameters.keys() - {"run", "model", "test", "evaluate"} | {"batch_size"}
    for name in sorted(options.keys() - known):
        raise FedworthError(f"value_at_sites has no option {name!r}.")
    options = {name: option for name, option in options.items() if option is not None}
    policy = as_policy(options.get("policy"))
    asked = {
        term: options.get(term) for term in ("game", "estimator", "baseline", "budget", "precision", "seed")
    }
    settled_terms(policy or Policy(), asked, metric, evaluates=True)
    if policy:
        options["policy"] = policy.model_dump(mode="json", exclude_unset=True)
    with refusing("The options of value_at_sites travel in the job, and must be plain data", TypeError):
        return dict(json.loads(json.dumps(options)))
