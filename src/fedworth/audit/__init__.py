"""Warning signs in a run's updates. docs/paying.md says how often each fires on honest runs."""

from fedworth.audit.copies import copies
from fedworth.audit.evidence import weigh_evidence
from fedworth.audit.idle import idlers
from fedworth.audit.weights import odd_weights
from fedworth.results import Sign
from fedworth.updates import History

__all__ = ["warning_signs"]


def warning_signs(history: History) -> tuple[Sign, ...]:
    untrained = weigh_evidence(history).untrained
    signs = [*idlers(history, untrained), *copies(history, untrained), *odd_weights(history)]
    places = {client: place for place, client in enumerate(history.clients)}
    return tuple(sorted(signs, key=lambda sign: (not sign.no_training, places[sign.client])))
