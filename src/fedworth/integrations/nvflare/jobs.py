"""Adding the recorder to a job that is written in Python."""

from pathlib import Path
from typing import Any, TypeVar

from fedworth.errors import FedworthError
from fedworth.files import PathLike
from fedworth.integrations.nvflare.component import RunRecorder
from fedworth.integrations.nvflare.rules import rule_of
from fedworth.policy import PolicyChoice
from fedworth.run.servers import ServerRule, as_rule
from fedworth.run.validation import checked_terms

Job = TypeVar("Job")


def record(
    job: Job,
    path: PathLike,
    *,
    resume: bool = False,
    server: ServerRule | str | None = None,
    policy: PolicyChoice = None,
) -> Job:
    """Have the server of a Recipe or a FedJob record each round in its folder `path`. Returns `job`.

    `server` states the rule of a controller of your own; NVFlare's are recognised.
    `resume` and `policy` are the Recorder's.
    """
    inner: Any = getattr(job, "_job", job)  # a Recipe has no public way to take a component
    if not hasattr(inner, "to_server"):
        raise FedworthError(f"Expected an NVFlare Recipe or FedJob, not this {type(job).__name__}.")
    if app := inner._deploy_map.get("server"):
        config = app.app_config
        rule_of([*config.components.values(), *(workflow.controller for workflow in config.workflows)])
    policy = checked_terms(server, policy).policy
    # Otherwise NVFlare copies a part of fedworth into the job, as if it were the user's code.
    inner.set_app_packages([*inner.job.app_packages, "fedworth"])
    rule = None if server is None else str(as_rule(server))
    inner.to_server(RunRecorder(str(Path(path).expanduser().absolute()), resume, rule, policy), id="fedworth")
    return job
