"""Files that list classes: one a line, or a table of ids and display names."""

from pathlib import Path

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.sheet import SEPARATORS, reading, split

_ID_HEADERS = ("id", "labelname", "label", "class")
_NAME_HEADERS = ("name", "displayname")


def read_classes(path: Path) -> list[Class]:
    path = Path(path)
    with reading(path):
        lines = list(enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1))
        if path.suffix.lower() in (".csv", ".tsv"):
            found = _from_table(lines)
        else:
            found = [(number, Class(line.strip(), line.strip())) for number, line in lines if line.strip()]
    seen: dict[str, int] = {}
    for number, entry in found:
        if (first := seen.setdefault(entry.id, number)) != number:
            raise UserError(f"{path}, line {number}: {entry.id!r} is also on line {first}. List it once.")
    if not found:
        raise UserError(f"{path} lists no classes. Give one class a line.")
    return [entry for _, entry in found]


def _from_table(lines: list[tuple[int, str]]) -> list[tuple[int, Class]]:
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for _, line in lines))
    rows = [(number, cells) for number, line in lines if any(cells := split(line, separator))]
    id_at, name_at = 0, 1
    for at, (_, cells) in enumerate(rows[:5]):
        header = [cell.casefold() for cell in cells if cell]
        if all(cell in _ID_HEADERS + _NAME_HEADERS for cell in header) and (at == 0 or len(set(header)) > 1):
            if header[0] in _NAME_HEADERS and len(header) > 1:
                id_at, name_at = 1, 0
            rows = rows[at + 1 :]
            break
    padded = [(number, [*cells, ""]) for number, cells in rows]
    return [(number, Class(row[id_at], row[name_at] or row[id_at])) for number, row in padded if row[id_at]]
