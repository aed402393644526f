"""The report, the payouts and the statements, in one folder."""

import re
from pathlib import Path

from fedworth import progress
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike, write_atomically
from fedworth.payouts import Payout
from fedworth.report.pages import render_statement, report_page
from fedworth.report.statements import statement_figures
from fedworth.results import Result

REPORT, PAYOUTS, STATEMENTS = "report.html", "payouts.csv", "statements"
_STATEMENT = re.compile(r"[0-9]+-[\w-]*\.html")


def write_report(subject: Payout | Result, folder: PathLike, *, overwrite: bool = False) -> Path:
    """Write the report and, for a payout, its CSV and the statements. Return the report's path."""
    payout, result = (subject, subject.result) if isinstance(subject, Payout) else (None, subject)
    if not isinstance(result, Result):
        raise FedworthError(
            "A report needs a result, or a payout made from one. Plain values are not enough."
        )
    folder = Path(folder)
    with refusing(f"Cannot write the report in {folder}", OSError):
        earlier = [path for path in (folder / REPORT, folder / PAYOUTS) if path.exists()]
        earlier += [path for path in (folder / STATEMENTS).glob("*") if _STATEMENT.fullmatch(path.name)]
        if earlier and not overwrite:
            raise FedworthError(
                f"{earlier[0]} already exists. Choose another folder, or ask to overwrite it."
            )
        page = report_page(result, payout)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A statement left from another payout could be sent out by mistake.
        for path in earlier:
            path.unlink()
        if payout:
            payout.save_csv(folder / PAYOUTS)
            _write_statements(result, payout, folder / STATEMENTS)
        write_atomically(folder / REPORT, page)
    return folder / REPORT


def _write_statements(result: Result, payout: Payout, folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    figures = statement_figures(result, payout)
    with progress.task("Writing statements", len(figures)) as advance:
        for number, (member, own) in enumerate(figures.items(), 1):
            # The number keeps names apart that differ only in case or punctuation.
            name = f"{number:0{len(str(len(figures)))}}-" + "-".join(re.findall(r"\w+", str(member)))[:40]
            write_atomically(folder / f"{name}.html", render_statement(member, own, result))
            advance(1)
