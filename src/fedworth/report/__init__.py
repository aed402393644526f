"""The report for the operator, and a statement for each member."""

from fedworth.report.folder import write_report
from fedworth.report.pages import report_page
from fedworth.report.statements import statement_page

__all__ = ["report_page", "statement_page", "write_report"]
