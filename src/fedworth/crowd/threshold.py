"""The accuracy to ask of devices: equations 3 to 5 of the Crowd-FL paper."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedworth.crowd.domains import (
    BELOW_ONE,
    FRACTION,
    NOT_NEGATIVE,
    OFFSET,
    POSITIVE,
    TARGET,
    UNIT,
    UP_TO_ONE,
    Floats,
    check,
)
from fedworth.errors import FedworthError, whole_number

EPSILON = 1e-3


@dataclass(frozen=True)
class Threshold:
    """Admit the devices whose θ is at most `theta`."""

    theta: float
    participants: float  # K(t): expected under the uniform assumption, counted for a measured list
    objective: float  # equation 4
    rounds: int | None  # equation 3, rounded up; None without its constant
    capped: bool  # whether `max_rounds` moved the threshold
    devices: int
    low: float
    high: float
    # Both as functions of θ.
    participation: Callable[[Any], Any] = field(repr=False, compare=False)
    utility: Callable[[Any], Any] = field(repr=False, compare=False)


def rounds_needed(theta: ArrayLike, epsilon: float = EPSILON, constant: float | None = None) -> Any:
    """Equation 3: constant·ln(1/ε) / (1 − θ) rounds reach the global accuracy ε."""
    thetas = BELOW_ONE.array("`theta`", theta)
    if constant is None:
        raise FedworthError(
            "Rounds depend on the task, through the `constant` of equation 3. Give the one that "
            "`crowd train` measures with --constant, or a pilot's --pilot-rounds and --pilot-theta."
        )
    check(epsilon=(epsilon, FRACTION), constant=(constant, POSITIVE))
    return -constant * math.log(epsilon) / (1 - thetas)


def rounds_constant(rounds: int, theta: float, epsilon: float = EPSILON) -> float:
    """The constant of equation 3, from a pilot training.

    Args:
        rounds: How many the pilot took.
        theta: The loosest θ that its devices worked to.
        epsilon: The global accuracy that it reached.

    Returns:
        The `constant` with which `rounds_needed` gives the pilot's own rounds.

    >>> round(rounds_constant(127, theta=0.1, epsilon=1e-4), 1)
    12.4
    """
    theta = BELOW_ONE.number("The pilot's θ", theta)
    return whole_number("The pilot's rounds", rounds, least=1) / float(rounds_needed(theta, epsilon, 1))


def whole_rounds(theta: float, epsilon: float, constant: float | None) -> int | None:
    """Equation 3 rounded up, or None without its constant, for which no default is near the truth."""
    if constant is None:
        return None
    # A threshold that was set by a cap must not round up past that cap.
    return math.ceil(float(rounds_needed(theta, epsilon, constant)) * (1 - 1e-9))


def loosest_theta(max_rounds: int | None, epsilon: float, constant: float | None) -> float:
    """The largest θ for which equation 3 stays within `max_rounds`."""
    check(epsilon=(epsilon, FRACTION))
    if max_rounds is None:
        return 1.0
    fewest = float(rounds_needed(0, epsilon, constant))
    theta = 1 - fewest / whole_number("`max_rounds`", max_rounds, least=1)
    if theta < TARGET.low:
        raise FedworthError(
            f"No θ reaches the global accuracy {epsilon:g} in {max_rounds} rounds: even exact local "
            f"solutions take {fewest:.4g}. Allow more rounds, or raise `epsilon`."
        )
    return theta


def participation(theta: ArrayLike, devices: int = 20, low: float = 0.1, high: float = 0.9) -> Any:
    """K(t): how many of the devices meet θ, if their accuracies are uniform from `low` to `high`."""
    _check_uniform(devices, low, high)
    return devices * np.clip((UNIT.array("`theta`", theta) - low) / (high - low), 0, 1)


def optimal_accuracy(
    devices: int | None = None,
    gamma: float = 1.0,
    eta: float = 1.0,
    zeta: float = 0.0,
    low: float | None = None,
    high: float | None = None,
    *,
    measured: ArrayLike | None = None,
    max_rounds: int | None = None,
    epsilon: float = EPSILON,
    constant: float | None = None,
) -> Threshold:
    """The θ that maximises gamma·(1 − 10^−(η(1 − θ) + ζ)) + (1 − θ)·K(t), which is equation 4.

    The accuracies of `devices` (20) are uniform from `low` (0.1) to `high` (0.9), unless they are
    listed in `measured`. `max_rounds` is the paper's T_max, a cap on equation 3, which needs its
    `constant` from a pilot training.
    """
    check(gamma=(gamma, UP_TO_ONE), eta=(eta, NOT_NEGATIVE), zeta=(zeta, OFFSET))
    cap = loosest_theta(max_rounds, epsilon, constant)

    def joining(theta: Any) -> Any:
        return (
            participation(theta, count, least, most)
            if measured is None
            else listed.searchsorted(theta, "right")
        )

    def utility(theta: Any) -> Any:
        return gamma * (1 - 10.0 ** -(eta * (1 - theta) + zeta)) + (1 - theta) * joining(theta)

    if measured is None:
        count = 20 if devices is None else devices
        least, most = 0.1 if low is None else low, 0.9 if high is None else high
        _check_uniform(count, least, most)
        free = _stationary_point(count, gamma, eta, zeta, least, most)
        theta = min(free, cap)
    else:
        if (devices, low, high) != (None, None, None):
            raise FedworthError("Measured accuracies set `devices`, `low` and `high`. Leave those out.")
        listed = _sorted_accuracies(measured)
        count, least, most = len(listed), float(listed[0]), float(listed[-1])
        # Between two devices' accuracies the objective only falls, so the best threshold is one of them.
        utilities = utility(listed)
        free, theta = listed[utilities.argmax()], listed[np.where(listed <= cap, utilities, -np.inf).argmax()]
    if cap < least:
        raise FedworthError(
            f"Nobody would join: {max_rounds} rounds need θ ≤ {cap:.4g}, and the best device has {least:g}. "
            f"Allow at least {whole_rounds(least, epsilon, constant)} rounds."
        )
    theta = float(theta)
    figures = float(joining(theta)), float(utility(theta)), whole_rounds(theta, epsilon, constant)
    return Threshold(theta, *figures, bool(theta < free), int(count), least, most, joining, utility)


def _stationary_point(devices: int, gamma: float, eta: float, zeta: float, low: float, high: float) -> float:
    """Equation 5 in closed form. Newton's method, which the paper suggests, runs into its pole."""
    from scipy.special import wrightomega

    theta, steepness = (1 + low) / 2, eta * math.log(10)
    if eta:
        # ω(x) = W₀(eˣ), so the argument of W₀ is never formed and cannot overflow.
        logarithm = sum(map(math.log, [steepness, steepness, gamma, high - low])) - math.log(2 * devices)
        theta -= float(wrightomega(logarithm - steepness * (1 - theta) - zeta * math.log(10))) / steepness
    return min(max(theta, low), high)


def _check_uniform(devices: int, low: float, high: float) -> None:
    check(devices=(whole_number("`devices`", devices, least=1), POSITIVE), low=(low, UNIT), high=(high, UNIT))
    if low >= high:
        raise FedworthError(f"`low` ({low:g}) must be below `high` ({high:g}).")


def _sorted_accuracies(measured: ArrayLike) -> Floats:
    listed = np.sort(UNIT.array("A measured θ", measured), axis=None)
    if not len(listed) or listed[0] == 1:
        raise FedworthError("Nobody would join: no device has a measured θ below 1.")
    return listed
