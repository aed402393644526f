"""The report, the payouts and the statements, in one folder."""

import re
from pathlib import Path

from fedworth import progress
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike, check_writable, write_atomically
from fedworth.payouts import Payout
from fedworth.report.letterhead import Date, Letterhead
from fedworth.report.pages import report_page
from fedworth.report.statements import PAYOUT, Statements
from fedworth.results import Result

REPORT, PAYOUTS, STATEMENTS = "report.html", "payouts.csv", "statements"
_STATEMENT = re.compile(r"[0-9]+-[\w-]*\.html")


def write_report(
    subject: Payout | Result,
    folder: PathLike,
    *,
    overwrite: bool = False,
    consortium: str | None = None,
    contact: str | None = None,
    date: Date = None,
) -> Path:
    """Write the report and, for a payout, its CSV and the statements.

    Args:
        subject: A payout, or a result for the values alone. An instalment is saved in the folder too.
        folder: Where to write.
        overwrite: Replace an earlier report there, and all its statements.
        consortium: Its name, if the policy has none.
        contact: Whom a member should ask. By default the policy's.
        date: The pages' date. By default today's.

    Returns:
        The report's path.

    Example:
        >>> import fedworth
        >>> result = fedworth.shapley(lambda coalitions: coalitions @ [3.0, 1.0], n=2)
        >>> write_report(fedworth.pay(result, "100.00"), "pages", contact="ann@example.org").name
        'report.html'
    """
    payout, result = (subject, subject.result) if isinstance(subject, Payout) else (None, subject)
    if not isinstance(result, Result):
        raise FedworthError(
            "A report needs a result, or a payout made from one. Plain values are not enough."
        )
    folder = Path(folder)
    letterhead = Letterhead.of(payout.policy if payout else result.policy, consortium, contact, date)
    with refusing(f"Cannot write the report in {folder}", OSError):
        earlier = [path for path in (folder / REPORT, folder / PAYOUTS) if path.exists()]
        earlier += [path for path in (folder / STATEMENTS).glob("*") if _STATEMENT.fullmatch(path.name)]
        if earlier and not overwrite:
            raise FedworthError(
                f"{earlier[0]} already exists. Choose another folder, or ask to overwrite it."
            )
        page = report_page(result, payout, letterhead)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if payout and payout.earlier:  # its statements are checked against this
            saved, text = folder / PAYOUT, payout.to_json()
            check_writable(saved, overwrite or (saved.is_file() and saved.read_bytes() == text.encode()))
            write_atomically(saved, text)
        # A statement left from another payout could be sent out by mistake.
        for path in earlier:
            path.unlink()
        if payout:
            payout.save_csv(folder / PAYOUTS)
            _write_statements(Statements(payout), letterhead, folder / STATEMENTS)
        write_atomically(folder / REPORT, page)
    return folder / REPORT


def _write_statements(statements: Statements, letterhead: Letterhead, folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    with progress.task("Writing statements", len(statements.file_names)) as advance:
        for member, name in statements.file_names.items():
            write_atomically(folder / name, statements.page(member, letterhead))
            advance(1)
