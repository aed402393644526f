"""The figures on a member's statement: written into its page, and read back from what the page shows."""

import json
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.payouts import Payout
from fedworth.report import words
from fedworth.results import Result
from fedworth.results.parts import figure_format
from fedworth.text import legible

VERSION = 1  # goes up if any figure's name or wording changes
_MOST_BYTES = 10**7


def statement_figures(result: Result, payout: Payout) -> dict[Client, dict[str, str]]:
    """For each member, all that its statement says, by name. None of it is another member's."""
    figure, signs = figure_format(result.members), result.signs_by_member
    shared = {
        "currency": payout.policy.currency or "",
        "pot": words.money(payout.pot),
        "members": f"{len(result.members):,}",
        "progress": words.progress(result),
        "rule": words.rule(payout.policy),
        "method": f"game {result.game or 'of your own'}, estimator {result.estimator}, seed {result.seed}",
        "policy warning": payout.policy_warning or "",
        "result hash": payout.result_sha256,
        "policy hash": payout.policy.sha256,
        "run fingerprint": result.run or "none",
        "test set hash": result.test_sha256 or "none",
    }
    attended: dict[Client, list[str]] = {}
    for entry in result.attendance:
        rounds = f"{len(entry.rounds):,} of {result.rounds:,} rounds, " if result.rounds else ""
        attended.setdefault(entry.member, []).append(f"{entry.client}: {rounds}weight {entry.weight:,.10g}")
    found = {}
    for member in result.members:
        name, amount = member.client, payout.amounts[member.client]
        own = {
            "member": name,
            "amount": words.money(amount),
            "part of the pot": f"{payout.part(amount):.1%}",
            "range": " to ".join(map(words.money, payout.ranges.get(name, (amount, amount)))),
            "value": figure(member.value),
            "interval": " to ".join(map(figure, member.interval)),
            "remark": payout.remarks.get(name, ""),
            "attendance": "; ".join(attended.get(name, ["not recorded"])),
            "warning signs": " ".join(f"{s.client} {s.evidence}" for s in signs.get(name, [])) or "None.",
        }
        found[name] = {label: legible(text) for label, text in (shared | own).items()}
    return found


@dataclass(frozen=True)
class Statement:
    path: Path
    member: Client
    figures: list[tuple[str, str]]  # a name may come more than once

    def quoted(self, name: str) -> str:
        for label, text in self.figures:
            if label == name:
                return text
        raise FedworthError(f"The statement {self.path} was altered: it lacks its {name}.")

    @classmethod
    def read(cls, path: Path) -> "Statement":
        page = _Page()
        with refusing(f"Cannot read the statement {path}", OSError, ValueError, RecursionError):
            if path.stat().st_size <= _MOST_BYTES:
                page.feed(path.read_text("utf-8"))
            if "fedworth-statement" not in page.meta:
                raise FedworthError(f"{path} is not a member's statement, as `fedworth report` writes them.")
            if page.meta["fedworth-statement"] != str(VERSION):
                raise FedworthError(f"{path} is a statement of another version. Upgrade fedworth.")
            member = json.loads(page.meta.get("fedworth-member") or "")
            if not isinstance(member, Client):
                raise ValueError("it names no member")
        return cls(path, member, [(label, "".join(parts)) for label, parts in page.figures])


class _Page(HTMLParser):
    """Collects the text of each `<bdi data-figure=NAME>`."""

    def __init__(self) -> None:
        super().__init__()
        self.meta: dict[str | None, str | None] = {}
        self.figures: list[tuple[str, list[str]]] = []
        self._inside = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "meta":
            self.meta[attributes.get("name")] = attributes.get("content")
        elif name := attributes.get("data-figure"):
            self.figures.append((name, []))
            self._inside = True

    def handle_endtag(self, tag: str) -> None:
        self._inside &= tag != "bdi"

    def handle_data(self, data: str) -> None:
        if self._inside:
            self.figures[-1][1].append(data)
