"""What a policy holds, and how it is read."""

import hashlib
import json
import math
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictInt, ValidationError, model_serializer, model_validator

from fedworth.clients import Client
from fedworth.errors import FedworthError, as_typed, choose, refusing
from fedworth.files import PathLike, Record
from fedworth.names import checked_names
from fedworth.policy.money import ONCE_IN_HUNDREDTHS, as_money, percent, to_units, usual_decimals
from fedworth.text import checked_text

VALUATION_TERMS = ("game", "estimator", "metric", "baseline", "seed", "budget", "precision")
# What a policy means by leaving these out. An unwritten metric or test set stays open.
DEFAULTS = {"game": "auto", "estimator": "auto", "baseline": "auto", "seed": 0}
DEFAULT_PRECISION = 0.01
DEFAULT_SETTINGS = {"tolerance": 0.01, "change": 0.01, "patience": 5, "least_permutations": 100}
DEFAULT_SETTINGS |= {"together": 100, "of_gain": True}
# Listed here so that a slip shows when the policy is agreed, and not after training.
CHOICES = {
    "game": "auto replay blend or mr gtg",
    "estimator": "auto exact sampled-rows surrogate tmc adjusted-tmc group-testing leave-one-out",
    "metric": "accuracy balanced-accuracy macro-f1 auroc average-precision log-loss perplexity brier dice "
    "iou r2 squared-error absolute-error c-index",
    "negative": "zero shift refuse",
    "no_training": "refuse exclude pay",
    "late_solo": "refuse accept",
}
_ALSO_CALLED = {"f1": "macro-f1", "auc": "auroc", "roc-auc": "auroc", "mse": "squared-error"}
_ALSO_CALLED |= {"mae": "absolute-error", "jaccard": "iou", "auprc": "average-precision"}
_MOST_BYTES, _LONGEST_LINE = 10**7, 200


def spelled_out(choice: object) -> str:
    return _ALSO_CALLED.get(as_typed(choice), as_typed(choice))


def as_baseline(given: object) -> str | float:
    """A name, or a score in the metric's own units."""
    with suppress(TypeError, ValueError):
        if not isinstance(given, bool) and math.isfinite(number := float(given)):  # type: ignore[arg-type]
            return number
    if as_typed(given) not in ("auto", "initial", "chance"):
        raise FedworthError(f"The baseline must be auto, initial, chance or a number, not {given!r}.")
    return as_typed(given)


def one_line(term: str, text: object) -> str:
    if not isinstance(text, str) or len(line := " ".join(text.split())) > _LONGEST_LINE:
        raise FedworthError(f"`{term}` must be text of at most {_LONGEST_LINE} letters, in quotes.")
    return checked_text(f"`{term}`", line)


class Policy(Record):
    """How members are valued and paid. None means the default, but leaves the metric or test set open."""

    game: str | None = None
    estimator: str | None = None
    metric: str | None = None
    baseline: str | float | None = None
    seed: Annotated[StrictInt, Field(ge=0)] | None = None
    budget: Annotated[StrictInt, Field(ge=1)] | None = None
    precision: Annotated[float, Field(gt=0, lt=1)] | None = None
    settings: dict[str, int | float] = Field(default_factory=dict)  # of tmc and adjusted-tmc
    test_set: str | None = None  # its hash
    columns: tuple[str, ...] | None = None  # the test table's that are the model's inputs, in order
    classes: tuple[str, ...] | None = None  # the labels, in the order of the model's outputs

    # `sha256` leaves defaults out, so these can never change.
    currency: str | None = None
    decimals: Annotated[StrictInt, Field(ge=0, le=18)] = 2  # of the minor unit
    equal_part: str = "0%"
    floor: str = "0%"  # an amount, or a percentage of the pot
    cap: str = "100%"
    negative: str = "zero"
    no_training: str = "refuse"
    late_solo: str = "refuse"
    max_noise: str = "5%"  # the most of a pot that sampling noise may move, unless `precision` is more

    consortium: str | None = None  # its name, for the pages
    contact: str | None = None  # whom a member asks about its statement

    roster: dict[str, str] = Field(default_factory=dict)  # client id: payee
    rulings: dict[str, str] = Field(default_factory=dict)  # member: pay or exclude

    def __init__(self, /, **terms: Any) -> None:
        try:
            super().__init__(**_tidied(terms))
        except ValidationError as error:
            first = error.errors()[0]
            raise FedworthError(
                f"`{first['loc'][0]}` cannot be {first['input']!r}. {first['msg']}."
            ) from error

    @model_validator(mode="after")
    def _spell_amounts_one_way(self) -> Self:
        if "decimals" not in self.model_fields_set:
            object.__setattr__(self, "decimals", usual_decimals(self.currency))
        hashed = 2 if self._hashes_as_hundredths else self.decimals
        for term in ("floor", "cap"):
            if not (limit := getattr(self, term)).endswith("%"):
                finest = max(hashed, self.decimals)
                units = to_units(limit, finest, f"`{term}`", least=int(term == "cap"))
                coarse, rest = divmod(units, 10 ** (finest - hashed))
                amount = as_money(units, finest) if rest else as_money(coarse, hashed)
                object.__setattr__(self, term, f"{amount:f}" if units else "0%")
        alike = self.floor.endswith("%") == self.cap.endswith("%")
        if alike and Decimal(self.floor.rstrip("%")) > Decimal(self.cap.rstrip("%")):
            raise FedworthError(f"The floor of {self.floor} is above the cap of {self.cap}.")
        return self

    @property
    def _hashes_as_hundredths(self) -> bool:
        return self.currency in ONCE_IN_HUNDREDTHS and "decimals" not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _leave_such_decimals_unwritten(self, usual: Any) -> dict[str, Any]:
        hidden = "decimals" if self._hashes_as_hundredths else None
        return {term: value for term, value in usual(self).items() if term != hidden}

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with refusing(f"Cannot read the policy {path}", OSError, ValueError, RecursionError):
            if Path(path).stat().st_size > _MOST_BYTES:
                raise ValueError("it is over 10 MB")
            # Numbers stay as typed: 1.000 may mean a thousand.
            terms = tomllib.loads(Path(path).read_text("utf-8-sig"), parse_float=_Typed)
            if not terms:
                raise ValueError("it holds no terms")
        try:
            return cls(**terms)
        except FedworthError as error:
            raise FedworthError(f"{path}: {error}") from error

    @property
    def sha256(self) -> str:
        """A hash of the terms. Comments, order and spelling do not change it."""
        return content_hash(self)

    @property
    def metric_name(self) -> str | None:
        """As a result gives it: `metrics.py:dice` is `dice`."""
        return self.metric and re.split("[:.]", self.metric)[-1]

    def binds(self, agreed: str | None) -> bool:
        """Whether it fixes the defaults. Rulings alone do not, unless the run holds this very policy."""
        terms = self.without_rulings().sha256
        return terms != Policy().sha256 or agreed in (terms, self.sha256)

    def without_rulings(self) -> Self:
        return self.model_copy(update={"rulings": {}})

    def payee(self, client: Client) -> Client:
        return self.roster.get(str(client), client)

    def departure_from(self, agreed: str | None) -> str | None:
        """What a reader must be told if this is not the policy whose hash is `agreed`."""
        if agreed in (None, self.sha256):
            return None
        if agreed == self.without_rulings().sha256:
            return "Rulings to pay or exclude members were added to the agreed policy. Its other terms stand."
        return f"THIS IS NOT THE AGREED POLICY. That has the hash {agreed}, and this one {self.sha256}."


PolicyChoice = Policy | PathLike | None


def as_policy(policy: PolicyChoice) -> Policy | None:
    with refusing("A policy is a Policy or the path of a TOML file", TypeError):
        return policy if policy is None or isinstance(policy, Policy) else Policy.load(policy)


def content_hash(record: Record) -> str:
    """Fields at their defaults are left out, so a release that adds one keeps every earlier hash."""
    fields = record.model_dump(mode="json", exclude_defaults=True)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class _Typed(str):
    """A TOML number with a point."""


def _term(key: object) -> str:
    return as_typed(key).replace("-", "_")


def _tidied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The terms, each in its one spelling."""
    terms: dict[str, Any] = {}
    for key, value in given.items():
        if (term := _term(key)) not in Policy.model_fields:
            near = get_close_matches(term, Policy.model_fields, 1)
            cure = f"Did you mean `{near[0]}`?" if near else f"They are: {', '.join(Policy.model_fields)}."
            raise FedworthError(f"`{key}` is not one of a policy's terms. {cure}")
        if term in terms:
            raise FedworthError(f"`{term}` is set twice.")
        if value is not None:
            terms[term] = _tidy(term, value)
    return terms


def _tidy(term: str, value: Any) -> Any:
    text = str(value).strip()
    if term in CHOICES:
        return (
            text
            if term == "metric" and ":" in text
            else _one_of(f"`{term}`", spelled_out(value), CHOICES[term])
        )
    if term == "baseline":
        return as_baseline(value)
    if term in ("equal_part", "floor", "cap", "max_noise"):
        return _limit(term, value)
    if term in ("consortium", "contact"):
        return one_line(term, value) or None
    if term == "settings":
        return _settings(value)
    if term in ("roster", "rulings"):
        return _table(term, value)
    if term in ("columns", "classes"):
        return checked_names(term, value)
    if term == "test_set":
        if not re.fullmatch("[0-9a-fA-F]{64}", text):
            raise FedworthError(f"`test_set` must be the hash that `fedworth policy` gives, not {value!r}.")
        return text.lower()
    if term == "currency":
        if not isinstance(value, str) or not re.fullmatch("[A-Za-z]{2,12}", text):
            raise FedworthError(f"`currency` must be a code in letters, such as EUR, not {value!r}.")
        return text.upper()
    return int(text) if re.fullmatch("[0-9]{1,30}", text) else value


def _one_of(kind: str, name: Any, names: str) -> str:
    return choose(kind, name, {option: option for option in names.split()})


def _limit(term: str, value: Any) -> str:
    text = str(value).strip()
    if number := percent(text):
        return f"{number}%"
    if term == "equal_part" and text == "0":
        return "0%"
    if term in ("equal_part", "max_noise") or "%" in text:
        raise FedworthError(f'`{term}` must be a percentage up to 100, such as "20%", not {value!r}.')
    if type(value) is not str and re.fullmatch(r"0\.0*[1-9][0-9]*", text):
        raise FedworthError(
            f'`{term} = {text}` is ambiguous. Write "{float(text):.0%}" for a part of the pot, or "{text}" '
            "in quotes for an amount."
        )
    return text


def _settings(table: Any) -> dict[str, int | float]:
    """Those that differ from the defaults."""
    if not isinstance(table, Mapping):
        raise FedworthError("`settings` must be a table, such as settings = { tolerance = 0.001 }.")
    settings = {}
    for key, given in table.items():
        if (default := DEFAULT_SETTINGS.get(_term(key))) is None:
            raise FedworthError(f"`{key}` is not a setting. They are: {', '.join(DEFAULT_SETTINGS)}.")
        with refusing(f"The setting `{key}` must be a number, not {given!r}", TypeError, ValueError):
            if (number := float(given)) != default:
                settings[_term(key)] = int(number) if number.is_integer() else number
    return settings


def _table(term: str, table: Any) -> dict[str, str]:
    shape = '"client id" = "payee"' if term == "roster" else '"member" = "pay" or "exclude"'
    if not isinstance(table, Mapping):
        raise FedworthError(f"`{term}` must be a table, [{term}], of lines such as {shape}.")
    for key, entry in table.items():
        # TOML gives every line below a table's heading to that table.
        if _term(key) in Policy.model_fields:
            raise FedworthError(f"`{key}` stands under [{term}], where it has no effect. Move it above.")
        if not isinstance(entry, str) or not entry.strip():
            raise FedworthError(f"Each line of [{term}] reads {shape}, with quotes, and {key!r} does not.")
        checked_text(f"A name in [{term}]", f"{key} = {entry}")
    return {
        str(key): entry.strip() if term == "roster" else _one_of("ruling", entry, "pay exclude")
        for key, entry in table.items()
    }
