"""Files that list classes: one a line, or a table of ids, display names and descriptions."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.label_file import MAX_NAME
from sharding.importers.sheet import SEPARATORS, csv_rows, reading

# In order of preference. "label,class" is an id and a name.
_ID_HEADERS = ("id", "classid", "labelid", "categoryid", "labelname", "label", "class")
_NAME_HEADERS = ("name", "displayname", "classname", "class", "label")
_DESCRIPTION_HEADERS = ("description", "definition")
# Such as attribute_id and tagName, but not orchid or surname.
_OTHER_ID = re.compile(r"(?i:(.*[\s_-])?(id|index|idx|mid|code|number|key))|.*[a-z](Id|ID)")
_OTHER_NAME = re.compile(r"(?i:.*[\s_-]name|tag|category|attribute|title)|.*[a-z]Name")
_HEAD_ROWS = 10


class _Columns(NamedTuple):
    start: int  # the first row below the header
    id: int
    name: int
    description: int | None = None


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
        if max(len(entry.id), len(entry.name)) > MAX_NAME:
            raise UserError(
                f"{path}, line {number}: a name is past the limit of {MAX_NAME:,} characters. Shorten it."
            )
        if (first := seen.setdefault(entry.id, number)) != number:
            raise UserError(
                f"{path}, line {number}: {quoted(entry.id)} is also on line {first}. List it once."
            )
    if not found:
        raise UserError(f"{path} lists no classes. Give one class a line.")
    return [entry for _, entry in found]


def _from_table(path: Path, lines: list[str]) -> list[tuple[int, Class]]:
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    parsed = csv_rows(path, (f"{line}\n" for line in lines), separator)
    rows = [(number, cells) for number, row in parsed if any(cells := [cell.strip() for cell in row])]
    columns = _columns([cells for _, cells in rows[:_HEAD_ROWS]])
    found = []
    has_names = any(_cell(cells, columns.name) for _, cells in rows[columns.start :])
    for number, cells in rows[columns.start :]:
        key, name, description = (_cell(cells, at) for at in columns[1:])
        # With no header to go by, a row without a name may be a title.
        if not key or (has_names and not name and not columns.start):
            raise UserError(f"{path}, line {number} lacks an id or a name. Complete or remove it.")
        if columns.description is not None and any(cells[len(rows[columns.start - 1][1]) :]):
            raise UserError(
                f"{path}, line {number} has more cells than the header. Put quotes around its description."
            )
        found.append((number, Class(key, name or key, description=description or None)))
    return found


def _cell(cells: list[str], at: int | None) -> str:
    return cells[at] if at is not None and at < len(cells) else ""


def _columns(head: list[list[str]]) -> _Columns:
    for at, cells in enumerate(head):
        words = [re.sub(r"[\s_-]", "", cell.casefold()) for cell in cells]
        ids, names, texts = (
            [words.index(word) for word in headers if word in words]
            for headers in (_ID_HEADERS, _NAME_HEADERS, _DESCRIPTION_HEADERS)
        )
        other_ids, other_names = (
            [place for place, cell in enumerate(cells) if pattern.fullmatch(cell[:100])]
            for pattern in (_OTHER_ID, _OTHER_NAME)
        )
        # Beside an id alone, a description is the display name, as in Open Images.
        keys = list(dict.fromkeys((ids or other_ids)[:1] + (names + other_names)))
        if len(keys) == 1 and texts and keys[0] in names + other_names and keys[0] not in ids:
            return _Columns(at + 1, keys[0], keys[0], texts[0])
        if len(keys) > 1:
            return _Columns(at + 1, keys[0], keys[1], *texts[:1])
        if keys and texts:
            return _Columns(at + 1, keys[0], texts[0])
        if (
            at == 0
            and sum(map(bool, cells)) == 1
            and (ids or names or texts or (keys and "_" in "".join(cells)))
        ):
            return _Columns(1, *2 * (keys or texts))
    # Whatever its words, a first row with a word for an id stands above a column of numbers.
    if len(head) > 2 and len(head[0]) > 1 and all(head[0][:2]) and not head[0][0].isdigit():
        return _Columns(int(all(cells[0].isdigit() for cells in head[1:])), 0, 1)
    return _Columns(0, 0, 1)
