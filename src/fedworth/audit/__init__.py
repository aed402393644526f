"""Warning signs in a run's updates and solo runs. docs/paying.md says how often each fires."""

from threadpoolctl import ThreadpoolController

from fedworth.audit.copies import copies
from fedworth.audit.sample import Sample
from fedworth.audit.solos import solo_signs
from fedworth.audit.training import training_signs
from fedworth.audit.weights import odd_weights
from fedworth.results import Sign
from fedworth.updates import History

__all__ = ["warning_signs"]

_THREADS = ThreadpoolController()


def warning_signs(history: History) -> tuple[Sign, ...]:
    """What deserves a look before paying. No value depends on it.

    Args:
        history: The run, loaded.

    Returns:
        The signs, with those that can stop `pay` first.
    """
    sample, places = Sample.of(history), {client: place for place, client in enumerate(history.clients)}
    # These products are small, and NumPy's threads would only fight with torch's.
    with _THREADS.limit(limits=1, user_api="blas"):
        signs = list(training_signs(history, sample)) if sample.layers else []
        idle = [places[sign.client] for sign in signs if sign.no_training]
        signs += [*copies(history, sample, idle), *solo_signs(history, sample), *odd_weights(history)]
    return tuple(sorted(signs, key=lambda sign: (not sign.can_stop_pay, places[sign.client])))
