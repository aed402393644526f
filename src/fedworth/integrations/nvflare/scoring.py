"""A workflow that values a run on the test data of the job's sites."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.impl.controller import Controller
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.abstract.model_persistor import ModelPersistor
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from fedworth.errors import FedworthError, refusing
from fedworth.files import check_writable
from fedworth.integrations.at_sites import check_consent, direction, value_by_asking
from fedworth.integrations.nvflare.component import RunRecorder
from fedworth.integrations.nvflare.messages import JobAbortedError, ask, like
from fedworth.integrations.nvflare.paths import check_path, on_server
from fedworth.policy import Policy
from fedworth.run import Run
from fedworth.scoring.function import Weights

_COUNTS = ("num_examples", "num-examples")
_UNCOUNTED = 1e-6  # every site's rows where none says: equal, and too few for a result to state a number
_TASK_INTERVAL = 0.1  # NVFlare's own two seconds would be most of the time for a small model


class SiteScoring(Controller):  # type: ignore[misc]
    """Its arguments are those of `value_at_sites`, with `options` for `fedworth.value` as plain data.

    `host` names the only machine on which the paths are right.
    """

    def __init__(
        self,
        run: str,
        out: str,
        metric: str,
        share_models: bool = False,
        higher_is_better: bool | None = None,
        rows: str | dict[str, float] | None = None,
        scored_before_training: bool = False,
        timeout: int = 3600,
        options: dict[str, Any] | None = None,
        host: str | None = None,
    ) -> None:
        super().__init__()
        check_consent(share_models)
        self.run, self.out, self.host = check_path(run), check_path(out), host
        self.metric, self.higher_is_better = metric, direction(metric, higher_is_better)
        self.share_models, self.scored_before_training = share_models, scored_before_training
        self.rows, self.timeout, self.options = rows, timeout, options

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type != EventType.START_RUN:
            return
        try:  # now, and not after hours of training
            run = on_server(self.run, self.host)
            recorded = [Path(r.path).expanduser() for r in _parts(fl_ctx) if isinstance(r, RunRecorder)]
            check_writable(on_server(self.out, self.host), overwrite=False)
            if run not in recorded:
                Run(run)
        except FedworthError as error:
            self.system_panic(f"fedworth: {error}", fl_ctx)

    def start_controller(self, fl_ctx: Any) -> None:
        pass

    def stop_controller(self, fl_ctx: Any) -> None:
        pass

    def process_result_of_unknown_task(self, *_: Any, **__: Any) -> None:
        """A score that came too late has been missed already."""

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        config = fl_ctx.get_prop(FLContextKey.RUNNER).config
        interval = config.task_request_interval
        config.task_request_interval = min(interval, _TASK_INTERVAL)
        try:
            with refusing("Cannot value at the sites", Exception):
                self._value(fl_ctx)
        except FedworthError as error:
            self.system_panic(f"fedworth: {error}", fl_ctx)
        except JobAbortedError:
            pass
        finally:
            config.task_request_interval = interval

    def _value(self, fl_ctx: Any) -> None:
        run, options = Run(on_server(self.run, self.host)), dict(self.options or {})
        if "policy" in options:
            options["policy"] = Policy(**options["policy"])
        without = options.get("without_sites") or ()
        without = {without} if isinstance(without, str) else set(without)
        sites = [client.name for client in fl_ctx.get_engine().get_clients() if client.name not in without]
        if not sites:
            raise FedworthError("No site is left to score at.")
        result = value_by_asking(
            run,
            partial(self._ask, sites, _template(fl_ctx), len(run.rounds), fl_ctx),
            metric=self.metric,
            share_models=self.share_models,
            higher_is_better=self.higher_is_better,
            **options,
        )
        result.save(on_server(self.out, self.host))
        self.log_info(fl_ctx, f"fedworth: the result is in {self.out}")

    def _ask(
        self, sites: list[str], template: dict[str, Any], rounds: int, fl_ctx: Any, models: list[Weights]
    ) -> list[dict[str, tuple[float, float] | Exception]]:
        # Every message has the same round, so that nothing but its numbers tells one model from another.
        messages = [
            FLModel(params=model | like(template, model), current_round=rounds - 1, total_rounds=rounds)
            for model in models
        ]
        tasks = [(FLModelUtils.to_shareable(message), sites) for message in messages]
        replies = ask(self.broadcast, AppConstants.TASK_VALIDATION, tasks, self.timeout, fl_ctx)
        return [self._scores(reply) for reply in replies]

    def _scores(self, reply: dict[str, Any]) -> dict[str, tuple[float, float] | Exception]:
        found = {
            s: self._metrics(s, result) for s, result in reply.items() if not isinstance(result, Exception)
        }
        counted = (name for name in _COUNTS if all(name in metrics for metrics in found.values()))
        rows = self.rows or next(counted, None)
        scores = {}
        for site, metrics in found.items():
            if isinstance(rows, Mapping) and site not in rows:
                raise FedworthError(f"`rows` lacks the site {site!r}.")
            count = _number(site, metrics, rows) if isinstance(rows, str) else rows[site] if rows else None
            scores[site] = _number(site, metrics, self.metric), _UNCOUNTED if count is None else count
        return reply | scores

    def _metrics(self, site: str, result: Any) -> dict[str, Any]:
        model = FLModelUtils.from_shareable(result)
        if model.params and not self.scored_before_training:
            raise FedworthError(
                f"The script of {site!r} trained when it was asked to evaluate, so its score may be another "
                "model's. Have it send only metrics `if flare.is_evaluate()`. If it scores the model that it "
                "received before it trains, pass scored_before_training=True."
            )
        return dict(model.metrics or {})


def _number(site: str, metrics: dict[str, Any], name: str) -> float:
    if name not in metrics:
        raise FedworthError(f"The site {site!r} reports no {name!r}, but: {', '.join(metrics) or 'nothing'}.")
    return float(metrics[name])


def _parts(fl_ctx: Any) -> list[Any]:
    return list(fl_ctx.get_engine().run_manager.components.values())


def _template(fl_ctx: Any) -> dict[str, Any]:
    """The job's own model shows the form that its clients expect, and has what a run leaves out."""
    model = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)
    for part in _parts(fl_ctx):
        if not model and isinstance(part, ModelPersistor):
            model = part.load(fl_ctx)
    return dict(model[ModelLearnableKey.WEIGHTS] or {}) if model else {}
