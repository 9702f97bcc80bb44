"""Keeping users' names as text in CSV files that a spreadsheet will open."""

import re

# Apostrophes before the sign are escaped too, which makes `unescape` an exact inverse.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def escape(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
