"""From what a user hands over to a scorer."""

import inspect
import logging
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fedworth.errors import FedworthError
from fedworth.results.options import ModelOptions
from fedworth.run.states import State
from fedworth.scoring.base import OutputScorer
from fedworth.scoring.find_layout import Known
from fedworth.scoring.function import PredictFunction
from fedworth.scoring.layout import OutputLayout
from fedworth.scoring.metrics import METRICS, MetricChoice, find_metric
from fedworth.scoring.model import Model
from fedworth.scoring.module.backbone import without_backbone
from fedworth.scoring.module.network import Network, private_copy
from fedworth.scoring.module.output_layer import last_layer_width, output_layer
from fedworth.scoring.module.tuning import tune
from fedworth.scoring.module.unrecorded import check_unrecorded
from fedworth.scoring.perceptron.scorer import perceptron_scorer
from fedworth.scoring.sites import Evaluate, EvaluateScorer
from fedworth.scoring.stacked import stacked_scorer
from fedworth.scoring.survey import read_layout, survey
from fedworth.scoring.test_set import TestSet
from fedworth.sheets.examples import Examples, check_guessed_classes
from fedworth.updates import ModelBatch, TensorRoles
from fedworth.updates.roles import (
    computing_dtype,
    guess_buffers,
    guess_output_layer,
    matching,
    stated_output_layer,
)


@dataclass(frozen=True)
class ScoringInputs:
    """A module or a `predict` function with a test set, or else `evaluate`."""

    model: Any = None
    test: Any = None
    evaluate: Evaluate | None = None
    metric: MetricChoice | None = None
    seed: int = 0
    device: str | torch.device = "auto"
    options: ModelOptions = field(default_factory=ModelOptions)


class ScoringSetup:
    """Reads the test set, and tells the roles of the tensors that training `changed`."""

    def __init__(self, inputs: ScoringInputs, initial: State, changed: list[str]) -> None:
        self._inputs, self._initial, options = inputs, initial, inputs.options
        self.test: TestSet | None = None
        self._model: Model | None = None
        changed, outputs = [key for key in changed if initial[key].is_floating_point()], None
        if not inputs.evaluate:
            if options.without_sites:
                raise FedworthError("`without_sites` is for an `evaluate` function that reports by site.")
            self._metric = find_metric("accuracy" if inputs.metric is None else inputs.metric)
            self._model, self.test = self._open_model()
            self._layout, outputs = self._read_layout(self._model, self.test)
        self.roles = self._roles(changed, outputs)

    @property
    def has_exclusive_classes(self) -> bool:
        """If so, any model shows whether the outputs are probabilities."""
        return self._layout is not None and (self._layout.exclusive or not self._layout.classifier)

    def scorer(self, ends: ModelBatch, plain: bool = False) -> OutputScorer | EvaluateScorer:
        """The quickest that gives the right answer, unless `plain`. `ends`: the first and last models."""
        inputs, model = self._inputs, self._model
        if inputs.evaluate:
            name = _reported_metric(inputs.evaluate, inputs.metric)
            return EvaluateScorer(inputs.evaluate, self._initial, ends, name, inputs.options.without_sites)
        assert model and self.test  # noqa: PT018
        split = isinstance(model, Network) and not plain and without_backbone(model, self.test, ends)
        model, test = split or (model, self.test)
        surveyed = survey(model, test, self._layout, ends)
        if isinstance(inputs.test, Examples) and inputs.test.guessed_classes:
            with model.fixed_randomness():  # the survey left the final model loaded
                outputs = torch.cat([model(batch) for batch in test.batches])
            check_guessed_classes(inputs.test, outputs.cpu().numpy())
        if isinstance(model, Network) and not plain:
            for offer in (perceptron_scorer, stacked_scorer):
                if quick := offer(model, surveyed, self._metric):
                    return quick
        return OutputScorer(model, surveyed, self._metric)

    def portable(self) -> ScoringInputs:
        """The same inputs, fit to send to another machine."""
        inputs, model = self._inputs, self._model
        if self.test is None or (isinstance(model, PredictFunction) and model.table is not None):
            return inputs
        own = private_copy(inputs.model).cpu() if isinstance(model, Network) else inputs.model
        return replace(inputs, model=own, test=self.test.as_source())

    def _open_model(self) -> tuple[Model, TestSet]:
        inputs = self._inputs
        if _is_predict(inputs.model):
            function = PredictFunction(inputs.model, self._initial, computing_dtype(self._initial.values()))
            return function, function.fit_batches(function.read(inputs.test, inputs.seed))
        network = Network(inputs.model, self._initial, inputs.device)
        given = TestSet(inputs.test, inputs.seed, network.next_token)
        try:
            test = network.adopt(given, inputs.options.output)
        except FedworthError as failure:
            if inputs.device != "auto" or network.device.type == "cpu":
                raise
            # It may use NumPy, or hold tensors that `to` does not move.
            network = Network(inputs.model, self._initial, "cpu")
            test = network.adopt(given, inputs.options.output)
            logging.getLogger("fedworth").warning(
                "Scoring on the CPU, since the GPU will not do. %s", failure
            )
        check_unrecorded(network, test.batches[0].first(4), inputs.options.as_given)
        tune(network, test.batches[0])
        return network, test

    def _read_layout(self, model: Model, test: TestSet) -> tuple[OutputLayout | None, int | None]:
        """With it, how many outputs the last layer must have, if that shows."""
        sample = test.batches[0].first(2)
        width = last_layer_width(model, sample) if isinstance(model, Network) else None
        known = Known(self._inputs.options.class_axis, model.next_token, width)
        if layout := read_layout(model, test, self._metric, known):
            return layout, None if layout.hard else layout.channels
        with model.fixed_randomness():
            return None, model(sample)[0].numel()

    def _roles(self, changed: list[str], outputs: int | None) -> TensorRoles:
        model, options, initial = self._model, self._inputs.options, self._initial
        if isinstance(model, Network):
            parameters, buffers = model.parameters_and_buffers(changed)
            changed = [key for key in changed if key in {*parameters, *buffers}]
        else:
            buffers = guess_buffers(initial)
        if options.buffers is not None:
            buffers = matching(list(initial), options.buffers, "buffers", "the run's tensors")
        shapes = {key: initial[key].shape for key in changed if key not in buffers}
        if options.output_layer is not None:
            head = stated_output_layer(shapes, options.output_layer, outputs)
        elif isinstance(model, Network) and self.test and outputs:
            head = {
                key: 0 for key in output_layer(model, self.test.batches[0].first(2), outputs) if key in shapes
            }
        else:
            head = guess_output_layer(shapes, outputs)
        dtype = model.dtype if model else computing_dtype(initial.values())
        return TensorRoles(list(shapes), [key for key in changed if key in buffers], dtype, head)


def _is_predict(model: Any) -> bool:
    """Anything else that is no module, such as a factory, is refused as a module."""
    if isinstance(model, nn.Module | type) or not callable(model):
        return False
    try:
        parameters = inspect.signature(model, annotation_format=Format.FORWARDREF).parameters.values()
    except ValueError:
        return True
    return any(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _reported_metric(evaluate: Callable[..., Any], metric: MetricChoice | None) -> str:
    """With `evaluate`, a metric's name only says what the function reports."""
    if callable(metric):
        raise FedworthError("`evaluate` computes its own score, so it takes no function as the metric.")
    if metric is None:
        return "score"
    known = METRICS.get(metric)
    if known and known.higher_is_better != (getattr(evaluate, "higher_is_better", True) is not False):
        raise FedworthError(
            f"{'Higher' if known.higher_is_better else 'Lower'} is better for {metric}. If that is what "
            f"`evaluate` reports, set evaluate.higher_is_better = {known.higher_is_better}."
        )
    return str(metric)
