"""Cells that name several classes: lists, and tags between commas, semicolons, bars or spaces."""

import ast
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sharding.errors import UserError, quoted

LIST_SEPARATOR = "\0"
"""Stands around and between the items of a list from Parquet."""
_MARKS = ",;|\n"
_NAMED = {"space": " ", "comma": ",", "semicolon": ";", "tab": "\t", "none": ""}
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


@dataclass(frozen=True)
class Hints:
    source: str
    is_class: Callable[[str], bool] | None  # if the classes are listed
    plural: bool  # the column has a name such as `tags`
    repeats: bool  # some image has several rows, so there is no need for several tags in a cell


def split_tags(cells: Collection[str], separator: str | None, hints: Hints) -> dict[str, list[str]]:
    """The tags in each of the distinct `cells`. Without a `separator`, it is found if the cells show it."""
    if separator == "none":
        return {cell: _listed(cell) if cell.startswith(LIST_SEPARATOR) else [cell] for cell in cells}
    whole = {cell for cell in cells if hints.is_class and hints.is_class(cell) and separator is None}
    tags = {cell: _listed(cell) for cell in cells if _is_list(cell) and cell not in whole}
    rest = [cell for cell in cells if cell not in tags]
    mark = _find_separator(rest, hints) if separator is None else _NAMED.get(separator, separator)
    return tags | {cell: [cell] if cell in whole else _pieces(cell, mark) for cell in rest}


def is_vector(tags: Sequence[str]) -> bool:
    """Whether a list has an entry for each class. Its values repeat, as class numbers would not."""
    return len(set(tags)) < len(tags) and all(tag.lower() in _VECTOR_ENTRIES for tag in tags)


_VECTOR_ENTRIES = {"0", "1", "-1", "0.", "1.", "-1.", "0.0", "1.0", "-1.0", "true", "false"}


def _pieces(cell: str, mark: str) -> list[str]:
    pieces = cell.split() if mark == " " else cell.split(mark) if mark else [cell]
    return [piece.strip() for piece in pieces if piece.strip()]


def _is_list(cell: str) -> bool:
    ends, inside = cell[:1] + cell[-1:], cell[1:-1]
    return cell.startswith(LIST_SEPARATOR) or ends == "[]" or (ends in ("()", "{}") and inside[:1] in "'\"")


def _listed(cell: str) -> list[str]:
    """From Parquet, or as JSON, Python or NumPy print a list. NumPy leaves the commas out."""
    if cell.startswith(LIST_SEPARATOR):
        return _pieces(cell, LIST_SEPARATOR)
    inside = cell[1:-1].strip()
    if not inside.startswith(("'", '"')):
        is_numbers = not re.search(r"[^\d\s.-]", inside)
        return _pieces(inside, " " if is_numbers else ",")
    tags, at = [], 0
    while string := _STRING.match(inside, at):
        tags.append(_unquoted(string[0]).strip())
        at = string.end()
        while at < len(inside) and inside[at] in ", \r\n":
            at += 1
    if at < len(inside):
        raise UserError(f"{quoted(cell)} is not a list of names. Write it as ['cat', 'dog'].")
    return [tag for tag in tags if tag]


def _unquoted(string: str) -> str:
    if "\\" not in string:
        return string[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            text = json.loads(string) if string[0] == '"' else ast.literal_eval(string)
        return text.encode().decode()
    except (ValueError, SyntaxError):
        raise UserError(f"{quoted(string)} has a backslash that escapes nothing. Double it.") from None


def _find_separator(cells: list[str], hints: Hints) -> str:
    """Empty if each cell is one name."""
    marks = [mark for mark in _MARKS + " " if any(mark in cell for cell in cells)]
    if is_class := hints.is_class:
        return max(["", *marks], key=lambda mark: sum(all(map(is_class, _pieces(c, mark))) for c in cells))
    if not marks:
        return ""
    if len(marks) > 1 and " " in marks:  # Beside another mark, spaces are parts of names.
        marks.remove(" ")
    mark = marks[0]
    split = [_pieces(cell, mark) for cell in cells]
    if mark == " ":
        shown = _words_combine(split)
    else:
        shown = (
            hints.plural or max(Counter(tag for tags in split for tag in set(tags)).values(), default=0) > 1
        )
    if len(marks) == 1 and shown != hints.repeats:
        return mark if shown else ""
    example = next(cell for cell in cells if mark in cell)
    flags = " or ".join(f"--tag-separator {'space' if one == ' ' else repr(one)}" for one in marks)
    raise UserError(
        f"{hints.source}: {quoted(example)} may be one class or several. Pass {flags} to split such cells, "
        "or --tag-separator none to keep them whole. A --classes list settles it too."
    )


def _words_combine(cells: list[list[str]]) -> bool:
    """Whether words are tags, and not parts of names such as `hot dog`."""
    words = {word for cell in cells for word in cell}
    if all(word.isdigit() for word in words):
        return True
    seen = {frozenset(cell) for cell in cells}
    several = [cell for cell in cells if len(cell) > 1]
    # Whoever writes `blow_down` in a cell of several words keeps spaces out of names.
    if any("_" in word for cell in several for word in cell):
        return True
    alone = {cell[0] for cell in cells if len(cell) == 1}
    before, after = defaultdict(set), defaultdict(set)
    for cell in cells:
        for left, word, right in zip(["", *cell], cell, [*cell[1:], ""], strict=False):
            before[word].add(left)
            after[word].add(right)
    bound = any(len(side[word]) == 1 and "" not in side[word] for word in words for side in (before, after))
    # Some cell is another with one more word, which is a cell by itself too.
    grows = any(frozenset(cell) - {word} in seen for cell in several for word in alone.intersection(cell))
    return grows and not bound
