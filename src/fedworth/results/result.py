"""Shapley values, and how they were made."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.files import Document, PathLike, save_text
from fedworth.policy import VALUATION_TERMS, Policy
from fedworth.policy.settling import AUTOMATIC, departures, refuse_choices
from fedworth.policy.terms import content_hash
from fedworth.results.options import ModelOptions
from fedworth.results.parts import Attendance, Member, Provenance
from fedworth.results.signs import Sign

if TYPE_CHECKING:
    from pandas import DataFrame

    from fedworth.results.figures import Plot


class Result(Document, Provenance):
    """Shapley values with their intervals, and how they were made."""

    FORMAT: ClassVar[str] = "fedworth result"
    VERSION: ClassVar[int] = 3

    estimator: str
    settings: dict[str, int | float]  # the estimator's
    budget: int | None
    precision: float | None
    seed: int
    evaluations: int  # distinct coalitions scored
    permutations: int | None  # sampled, by the estimators that sample them
    converged: bool  # False if the estimator stopped short of its precision or its stopping rule
    pot_noise: float | None  # 95% sure that sampling moved no more of a pot than this
    nobody: float  # U(nobody)
    everyone: float  # U(everyone)
    members: tuple[Member, ...]

    library: str | None = None  # the release of fedworth
    options: ModelOptions = ModelOptions()
    policy: Policy | None = None  # the one it was valued under
    agreed_policy: str | None = None  # the hash that the run holds
    not_automatic: tuple[str, ...] = ()  # "game" and "estimator", where `auto` would have picked another
    rounds: int | None = None
    lineage: tuple[str, ...] = Field((), repr=False)  # a hash of the run as it stood after each round
    attendance: tuple[Attendance, ...] = Field((), repr=False)
    signs: tuple[Sign, ...] = ()

    # Each coalition scored, in hexadecimal: bit i, from the lowest, is member i.
    utilities: dict[str, float] = Field(repr=False)
    non_finite: tuple[str, ...] = Field((), repr=False)  # those that took the lowest finite utility

    @model_validator(mode="after")
    def _names_each_client_once(self) -> Self:
        if len(self.values) != len(self.members):
            raise ValueError("a client is listed twice")
        if not self.members:
            raise ValueError("it lists no member")
        if self.attendance and {entry.member for entry in self.attendance} != self.values.keys():
            raise ValueError("its attendance and its members do not match")
        if not {sign.client for sign in self.signs} <= {entry.client for entry in self.attendance}:
            raise ValueError("a warning sign names a client that is not in the run")
        return self

    @model_validator(mode="after")
    def _row_sample_fits(self) -> Self:
        if self.row_sample and self.estimator != "sampled-rows":
            raise ValueError("only the estimator sampled-rows has a row sample")
        if (sample := self.row_sample) and {len(sample.rows), len(sample.spreads)} != {len(self.members) + 1}:
            raise ValueError("its row sample does not fit its members")
        return self

    @property
    def sha256(self) -> str:
        """A hash of all that the result holds, which statements quote."""
        return content_hash(self)

    @property
    def values(self) -> dict[Client, float]:
        """Each client's Shapley value, in the metric's units."""
        return {member.client: member.value for member in self.members}

    @property
    def intervals(self) -> dict[Client, tuple[float, float]]:
        """The 95% interval of each value."""
        return {member.client: member.interval for member in self.members}

    @property
    def shares(self) -> dict[Client, float]:
        """Each value over the sum of all values. A share can be negative."""
        self.check_gain()
        return {member.client: member.share.value for member in self.members if member.share}

    @property
    def share_intervals(self) -> dict[Client, tuple[float, float]]:
        self.check_gain()
        return {member.client: member.share.interval for member in self.members if member.share}

    @property
    def by_class(self) -> dict[Client, dict[int, float]]:
        """Each value split by the test rows' class. Empty for regression and for your own metric."""
        return {member.client: member.by_class for member in self.members}

    @property
    def by_round(self) -> dict[Client, dict[int, float]]:
        """Each value split by round. Empty unless the game is `mr` or `gtg`."""
        return {member.client: member.by_round for member in self.members}

    @property
    def by_site(self) -> dict[Client, dict[str, float]]:
        """Each value split by the site whose test data shows it. Empty unless `evaluate` reports by site."""
        return {member.client: member.by_site for member in self.members}

    @property
    def alone(self) -> dict[Client, float]:
        """The utility that each member reached alone, for those with a solo run."""
        return {member.client: member.alone for member in self.members if member.alone is not None}

    @property
    def gained(self) -> dict[Client, float]:
        """What each of those gained by joining: everyone's utility, less its own alone."""
        return {client: self.everyone - alone for client, alone in self.alone.items()}

    @property
    def is_first_format(self) -> bool:
        """Whether release 0.2.0 or an earlier one valued the run, so that its rules apply."""
        return self.library is not None and self.baseline is None

    @property
    def has_built_in_metric(self) -> bool:
        """Format version 1 does not say, but had only these."""
        first = ("accuracy", "balanced-accuracy", "macro-f1", "auroc", "log-loss", "r2", "squared-error")
        return self.metric in first if self.metric_built_in is None else self.metric_built_in

    @property
    def progress(self) -> str:
        """How the metric moved, in words."""
        sign = 1 if self.higher_is_better else -1
        before, after = sign * self.nobody, sign * self.everyone
        return f"{self.metric or 'the utility'} went from {before:z.4g} to {after:z.4g}"

    @property
    def sizes(self) -> dict[Client, float]:
        """Each member's usual weight in the server's mean. Empty without a recorded run."""
        sizes: dict[Client, float] = {}
        for entry in self.attendance:
            sizes[entry.member] = sizes.get(entry.member, 0) + entry.weight
        return sizes

    @property
    def signs_by_member(self) -> dict[Client, list[Sign]]:
        members = {entry.client: entry.member for entry in self.attendance}
        found: dict[Client, list[Sign]] = {}
        for sign in self.signs:
            found.setdefault(members[sign.client], []).append(sign)
        return found

    @property
    def policy_warning(self) -> str | None:
        """Set if the valuation did not follow the policy that the run holds."""
        return (self.policy or Policy()).departure_from(self.agreed_policy)

    def check_valued_under(self, policy: Policy) -> None:
        """Refuse a policy that calls for other values than these."""
        wanted = {term: getattr(policy, term) for term in (*VALUATION_TERMS, "test_set")}
        used = {term: getattr(self, term) for term in VALUATION_TERMS} | {"test_set": self.test_sha256}
        for term in ("game", "estimator"):
            if wanted[term] in (None, "auto") and used[term] in AUTOMATIC and term not in self.not_automatic:
                used[term] = "auto"
        if self.baseline is None:
            used["baseline"] = "initial"
        if policy.metric:
            wanted["metric"] = policy.metric_name
        conflicts = [
            f"its {term} is {wanted[term]}, and the result's is {used[term]}"
            for term in wanted
            if wanted[term] not in (None, used[term])
        ]
        is_own = not self.has_built_in_metric and self.evaluator != "evaluate"
        if policy.metric and ":" not in policy.metric and is_own and not conflicts:
            conflicts.append(
                f"its metric is the built-in {policy.metric}, and the result's is another function"
            )
        if policy.metric and ":" in policy.metric and self.metric_built_in and not conflicts:
            conflicts.append(f"its metric is the function {policy.metric}, and the result's is built in")
        payees = {entry.client: entry.member for entry in self.attendance} or {c: c for c in self.values}
        conflicts += [
            f"its roster pays {policy.payee(client)!r} for {client!r}, and the result pays {member!r}"
            for client, member in payees.items()
            if str(policy.payee(client)) != str(member)
        ]
        if conflicts:
            raise FedworthError(
                f"The result was not valued under this policy: {conflicts[0]}. Value the run again with it."
            )
        # A result of `shapley` has no game or baseline to agree on.
        is_of_a_run = any((self.library, self.policy, self.agreed_policy))
        if is_of_a_run and not self.is_first_format and policy.binds(self.agreed_policy):
            chosen = {term: used[term] for term in VALUATION_TERMS if term != "metric"}
            refuse_choices(departures(policy, chosen, self.settings))

    def check_gain(self) -> None:
        """Refuse unless the clients together gained something that can be shared."""
        if self.everyone <= self.nobody:
            subject, hint = "The run did not improve the model", ""
            if not self.game:
                subject = "The clients gained nothing together"
            elif self.game == "gtg" and not self.members[0].by_round:
                subject, hint = "No round moved the score enough for gtg to count it", " Use replay or mr."
            elif self.initial is not None and self.initial < self.everyone:
                subject = "The run did not beat the baseline"
                hint = ' To count from the initial model, which it did beat, use baseline="initial".'
            elif not self.has_built_in_metric and self.higher_is_better:
                hint = " If lower is better, give the function the attribute higher_is_better = False."
            raise FedworthError(
                f"{subject}: {self.progress}. There are values, but no shares or payouts.{hint}"
            )
        if math.fsum(self.values.values()) <= 0:
            raise FedworthError(
                f"The values from the estimator {self.estimator} do not sum to a gain, so there are no "
                "shares or payouts. Use the estimator auto."
            )

    def to_frame(self) -> "DataFrame":  # noqa: UP037  # or `inspect.signature` would fail
        """A row for each member: its value, the ends of its interval, and its share."""
        from pandas import DataFrame, Index

        rows = [(m.value, *m.interval, m.share.value if m.share else math.nan) for m in self.members]
        return DataFrame(rows, Index(list(self.values), name="member"), ["value", "low", "high", "share"])

    def plot(self) -> "Plot":  # noqa: UP037
        """The values with their intervals."""
        from fedworth.results.figures import value_plot

        return value_plot(self.members, self.metric)

    def _repr_html_(self) -> str:
        from fedworth.results.notebook import notebook_html

        summary = f"Estimator {self.estimator}, {self.evaluations:,} coalitions: {self.progress}."
        return notebook_html(
            self.members, self.metric, [summary, self.policy_warning], [*self.notes, *self.signs]
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        save_text(path, self.to_json(), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.read(Path(path))
