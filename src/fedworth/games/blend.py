"""Blend: a coalition lies between its members' solo models and the federation's."""

from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.games.recorded import RecordedGame
from fedworth.games.solo import Solos
from fedworth.run import Run


class Blend(RecordedGame):
    """Needs no updates, and runs only the solo models and the final one."""

    name = "blend"
    models_per_coalition = 0

    @classmethod
    def check(cls, run: Run) -> None:
        weights = run.weights_by_client()
        if not any(any(weights.get(client, {}).values()) for client in run.solos):
            raise FedworthError(
                f"The game blend needs solo runs, and the run {run.path} holds none of its clients'. "
                "Add them with Recorder.add_solo."
            )

    def prepare(self) -> list[str]:
        return []

    def predict(self, coalitions: Tensor) -> Tensor:
        assert self.solos
        return blend(self.solos, self.everyone, coalitions)


def blend(solos: Solos, everyone: Tensor, coalitions: Tensor) -> Tensor:
    """The better of two forms: a mean of the solo models' outputs, and a mean of scores."""
    mixed, dominance = solos.ensemble, solos.dominance(coalitions)
    of_scores = everyone + dominance @ (solos.scores - everyone)
    # An untrained model's flat outputs would leave the decision to the others, and cost it nothing.
    mixable = ~(coalitions & (solos.untrained | ~solos.usable) & (solos.shares(coalitions) > 0)).any(1)
    if mixed is None or not mixable.any():
        return of_scores
    of_outputs = mixed(solos.shares(coalitions[mixable])[:, solos.measured])
    # Specialists' masks cancel in a mean of outputs.
    of_scores[mixable] = of_outputs.where(of_outputs[:, :1] > of_scores[mixable, :1], of_scores[mixable])
    return of_scores
