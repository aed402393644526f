"""Tables that people type or save: CSV with any separator, or a spreadsheet."""

from fedworth.sheets.reading import read_sheet
from fedworth.sheets.sheet import Sheet

__all__ = ["Sheet", "read_sheet"]
