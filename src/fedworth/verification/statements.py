"""A statement as it was received, beside the one that the result gives."""

import html
import json
import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Self

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.payouts import Payout
from fedworth.report.letterhead import Letterhead
from fedworth.report.statements import VERSION, Statements
from fedworth.verification.differences import fail

_MOST_BYTES = 10**7
_META = re.compile(r'<meta name="fedworth-(\w+)" content="([^"]*)">')
_FIGURE = re.compile(r'<bdi data-figure="([^"]*)">([^<]*)')


@dataclass(frozen=True)
class Statement:
    path: Path
    text: str
    version: int
    member: Client
    letterhead: Letterhead | None  # none in version 1

    @classmethod
    def read(cls, path: Path) -> Self:
        with refusing(f"Cannot read the statement {path}", OSError, ValueError, TypeError, RecursionError):
            # Mail and editors change the ends of lines, which shows nowhere.
            text = path.read_text("utf-8-sig").strip() if path.stat().st_size <= _MOST_BYTES else ""
            meta = {name: html.unescape(content) for name, content in _META.findall(text)}
            if "statement" not in meta:
                raise FedworthError(f"{path} is not a member's statement, as `fedworth report` writes them.")
            if meta["statement"] not in ("1", str(VERSION)):
                raise FedworthError(f"{path} is a statement of another version. Upgrade fedworth.")
            version, member = int(meta["statement"]), json.loads(meta.get("member", ""))
            if type(member) not in (str, int):
                raise ValueError("it names no member")
            letterhead = (
                Letterhead.of(None, **json.loads(meta.get("letterhead", ""))) if version > 1 else None
            )
        return cls(path, text, version, member, letterhead)

    def quoted(self, name: str) -> str:
        for label, text in _figures(self.text):
            if label == name:
                return text
        raise FedworthError(f"The statement {self.path} was altered: it lacks its {name}.")

    def check_hashes(self, result_sha256: str, policy_sha256: str) -> None:
        if (quoted := self.quoted("result hash")) != result_sha256:
            raise FedworthError(
                f"The statement {self.path} quotes the result hash {quoted}, but this result has "
                f"{result_sha256}. One of them was altered, or they do not belong together."
            )
        if (quoted := self.quoted("policy hash")) != policy_sha256:
            raise FedworthError(
                f"The statement {self.path} quotes the policy hash {quoted}, but this policy has "
                f"{policy_sha256}. Ask for the file that the pot was split under, and give it with --policy."
            )

    def check(self, payout: Payout, statements: Statements) -> None:
        """Refuse unless the page is, letter for letter, the one that the payout gives."""
        if self.member not in payout.amounts:
            raise FedworthError(
                f"The statement {self.path} is for {self.member!r}, who is not in the result."
            )
        if not payout.earlier and 'data-figure="sum of pots"' in self.text:
            raise FedworthError(
                f"The statement {self.path} is for an instalment. Give the saved payout, not the result."
            )
        if head := self.letterhead:
            head = Letterhead.of(payout.policy, head.consortium or None, head.contact, head.date)
            expected = statements.page(self.member, head).strip()
        elif payout.result and payout.result.baseline is None and not payout.earlier:
            expected = statements.first_version(self.member).strip()
        else:
            raise FedworthError(
                f"The statement {self.path} has the form of release 0.2.0, which did not make this payout."
            )
        if self.text != expected:
            problem = f"The statement of {self.member!r} ({self.path}) does not match the result"
            fail(problem, _wrong_figures(self.text, expected) or [_wrong_line(self.text, expected)])


def _figures(page: str) -> list[tuple[str, str]]:
    return [(name, html.unescape(text)) for name, text in _FIGURE.findall(page)]


def _wrong_figures(page: str, expected: str) -> list[str]:
    shown, due = _figures(page), dict(_figures(expected))
    wrong = [f"its {n} reads {t!r}, and should read {due.get(n, '')!r}" for n, t in shown if t != due.get(n)]
    return wrong + [f"it lacks its {name}" for name in due if name not in dict(shown)]


def _wrong_line(page: str, expected: str) -> str:
    lines = enumerate(zip_longest(page.split("\n"), expected.split("\n")), 1)
    number, line, due = next((n, a or "", b or "") for n, (a, b) in lines if a != b)
    start = max(0, next((i for i, pair in enumerate(zip_longest(line, due)) if len(set(pair)) > 1), 0) - 20)
    return (
        f"its line {number} has {line[start : start + 80]!r} in place of {due[start : start + 80]!r}. If a "
        "browser saved the page anew, check the file as it was sent"
    )
