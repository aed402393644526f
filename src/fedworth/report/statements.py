"""Members' statements. `verify` writes each again and compares the whole page, so nothing can hide in one."""

import json
import re
from dataclasses import asdict
from functools import cached_property

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.payouts import Payout
from fedworth.report import explanations, words
from fedworth.report.letterhead import Date, Letterhead
from fedworth.report.reasons import Reasons
from fedworth.report.templating import template
from fedworth.results import Member
from fedworth.results.labels import short_labels, told_apart
from fedworth.text import legible

VERSION = 2  # goes up if a single letter of the page changes, and the earlier page is kept
PAYOUT = "payout.json"
_LONGEST_NAME = 50  # of up to four bytes a letter, within a file name's 255


def statement_page(
    payout: Payout,
    member: Client,
    *,
    consortium: str | None = None,
    contact: str | None = None,
    date: Date = None,
) -> str:
    """One member's figures, and nobody else's. The keywords are those of `write_report`."""
    if member not in payout.amounts:
        raise FedworthError(f"The payout has no member {member!r} to make a statement for.")
    return Statements(payout).page(member, Letterhead.of(payout.policy, consortium, contact, date))


class Statements:
    """What the statements of one payout share."""

    def __init__(self, payout: Payout) -> None:
        if not (result := payout.result):
            raise FedworthError("A statement needs a payout made from a result. Plain values are not enough.")
        self._payout, self._result, self._reasons = payout, result, Reasons(result, payout)
        self._members, self._signs = {m.client: m for m in result.members}, result.signs_by_member
        self._attended: dict[Client, list[str]] = {}
        for entry in result.attendance:
            rounds = f"{len(entry.rounds):,} of {result.rounds:,} rounds, " if result.rounds else ""
            said = f"{entry.client}: {rounds}weight {entry.weight:,.10g}"
            self._attended.setdefault(entry.member, []).append(said)

    @cached_property
    def file_names(self) -> dict[Client, str]:
        """No two differ by their number alone, so that none is sent to the wrong member."""
        members = list(self._members)
        slugs = ["-".join(re.findall(r"\w+", str(member))) for member in members]
        labels = told_apart(short_labels(slugs, _LONGEST_NAME, "--", str.lower), members, "-")
        return {
            member: f"{number:0{len(str(len(members)))}}-{label}.html"
            for number, (member, label) in enumerate(zip(members, labels, strict=True), 1)
        }

    def page(self, client: Client, letterhead: Letterhead) -> str:
        payout, member, reasons = self._payout, self._members[client], self._reasons
        figures = self._figures(member) | asdict(letterhead) | self._explained
        figures |= {
            "standing": reasons.standing(member),
            "size and turnout": reasons.effort(member),
            "score alone": reasons.alone(member),
            "due": words.money(payout.due[client]),
            "paid so far": words.money(payout.paid_so_far[client]),
            "balance": words.money(payout.balance[client].copy_abs()),
            "rulings": self._rulings(client),
            "command": self._command(client),
        }
        return template("statement.html").render(
            figures=figures,
            member=json.dumps(client),
            letterhead=json.dumps(asdict(letterhead)),
            version=VERSION,
            payout=payout,
            client=client,
            places=reasons.places(member),
            arithmetic=reasons.arithmetic(member),
            signs=self._signs.get(client, []),
            coverage=explanations.coverage(self._result),
        )

    def first_version(self, client: Client) -> str:
        """The page that release 0.2.0 wrote."""
        figures = {name: legible(text) for name, text in self._figures(self._members[client]).items()}
        return template("statement-1.html").render(
            figures=figures, member=json.dumps(client), version=1, game=self._result.game
        )

    @cached_property
    def _explained(self) -> dict[str, str]:
        result, payout = self._result, self._payout
        return {
            "measure": explanations.measure(result),
            "baseline": explanations.gain(result),
            "gain": self._reasons.figure(result.everyone - result.nobody),
            "noise": explanations.noise(result),
            "why wide": explanations.why_wide(result),
            "left open": explanations.left_open(result, payout.policy),
            "sum of pots": words.money(payout.total),
            "agreed policy hash": payout.agreed_policy if payout.policy_warning else "",
        } | self._shared

    @cached_property
    def _shared(self) -> dict[str, str]:
        result, payout = self._result, self._payout
        return {
            "currency": payout.policy.currency or "",
            "pot": words.money(payout.pot),
            "members": f"{len(result.members):,}",
            "progress": words.progress(result),
            "rule": words.rule(payout.policy),
            "method": f"game {result.game or 'of your own'}, estimator {result.estimator}, "
            f"seed {result.seed}",
            "policy warning": payout.policy_warning or "",
            "result hash": payout.result_sha256 or "",
            "policy hash": payout.policy.sha256,
            "run fingerprint": result.run or "none",
            "test set hash": result.test_sha256 or "none",
        }

    def _figures(self, member: Member) -> dict[str, str]:
        """Those that every version has."""
        payout, name, figure = self._payout, member.client, self._reasons.figure
        amount, signs = payout.amounts[name], self._signs.get(name, [])
        return self._shared | {
            "member": str(name),
            "amount": words.money(amount),
            "part of the pot": f"{payout.part(amount):.1%}",
            "range": " to ".join(map(words.money, payout.ranges.get(name, (amount, amount)))),
            "value": figure(member.value),
            "interval": " to ".join(map(figure, member.interval)),
            "remark": payout.remarks.get(name, ""),
            "attendance": "; ".join(self._attended.get(name, ["not recorded"])),
            "warning signs": " ".join(f"{sign.client} {sign.evidence}" for sign in signs) or "None.",
        }

    def _rulings(self, client: Client) -> str:
        rulings = self._payout.policy.rulings
        own, others = rulings.get(str(client)), len(rulings.keys() - {str(client)})
        said = [f"There is a ruling to {own} you." if own else "There is no ruling on you."]
        said += [f"Rulings on other members: {others:,}."] * bool(others)
        return " ".join(said) if rulings else ""

    def _command(self, client: Client) -> str:
        if self._payout.earlier:
            return f"fedworth verify {PAYOUT} {self.file_names[client]}"
        return f"fedworth verify result.json {self.file_names[client]}" + self._policy_option

    @cached_property
    def _policy_option(self) -> str:
        return " --policy policy.toml" * self._payout.needs_policy_file
