"""Files that list classes: one a line, or a table of ids and display names."""

import csv
import re
import unicodedata
from pathlib import Path

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.sheet import SEPARATORS, reading

# In order of preference. "label,class" is an id and a name.
_ID_HEADERS = ("id", "classid", "labelid", "categoryid", "labelname", "label", "class")
_NAME_HEADERS = ("name", "displayname", "classname", "description", "class", "label")
_HEAD_ROWS = 10


def read_classes(path: Path) -> list[Class]:
    path = Path(path)
    with reading(path):
        # Data sets are matched by id, so an accent must be stored alike whichever system saved the list.
        lines = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).split("\n")
        if path.suffix.lower() in (".csv", ".tsv"):
            found = _from_table(path, lines)
        else:
            found = [(n, Class(name, name)) for n, line in enumerate(lines, 1) if (name := line.strip())]
    seen: dict[str, int] = {}
    for number, entry in found:
        if (first := seen.setdefault(entry.id, number)) != number:
            raise UserError(f"{path}, line {number}: {entry.id!r} is also on line {first}. List it once.")
    if not found:
        raise UserError(f"{path} lists no classes. Give one class a line.")
    return [entry for _, entry in found]


def _from_table(path: Path, lines: list[str]) -> list[tuple[int, Class]]:
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    start, id_at, name_at = _columns([cells for _, cells in rows[:_HEAD_ROWS]])
    found = []
    has_names = any(any(cells[name_at : name_at + 1]) for _, cells in rows[start:])
    for number, cells in rows[start:]:
        key, name = ("".join(cells[at : at + 1]) for at in (id_at, name_at))
        # With no header to go by, a row without a name may be a title.
        if not key or (has_names and not name and not start):
            raise UserError(f"{path}, line {number} lacks an id or a name. Complete or remove it.")
        found.append((number, Class(key, name or key)))
    return found


def _columns(head: list[list[str]]) -> tuple[int, int, int]:
    """The first row below the header, if there is one, and the columns of ids and of names."""
    for at, cells in enumerate(head):
        words = [re.sub(r"[\s_-]", "", cell.casefold()) for cell in cells]
        ids = [words.index(word) for word in _ID_HEADERS if word in words]
        names = [words.index(word) for word in _NAME_HEADERS if word in words]
        columns = list(dict.fromkeys(ids[:1] + names))
        if len(columns) > 1 or (columns and at == 0 and sum(map(bool, cells)) == 1):
            return at + 1, columns[0], columns[min(1, len(columns) - 1)]
    return 0, 0, 1
