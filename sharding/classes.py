"""Classes. Within a list they are told apart by id, since display names repeat."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np

from sharding.errors import UserError, quoted
from sharding.spreadsheet import unescape

# Freebase's (Open Images) and WordNet's (ImageNet) mean one thing in every list, whatever it is called there.
_UNIVERSAL_ID = re.compile(r"/(m|g|oi)/\w+|n\d{8}")


@dataclass(frozen=True)
class Class:
    id: str
    name: str
    frequency: str | None = None  # LVIS's groups: "r"are, "c"ommon or "f"requent
    description: str | None = None  # what the class means, in words, for a vision-language model

    def record(self) -> dict[str, str | None]:
        """As it is stored. Without a description it is as in format version 1, and so is its fingerprint."""
        return {key: value for key, value in vars(self).items() if value or key != "description"}


def match(source: Sequence[Class], target: Sequence[Class]) -> np.ndarray:
    """int64 [len(source)]: each source class's position in `target`, or -1.

    Exporters number each file's classes anew, so an id counts only where the names do not contradict it.
    Otherwise the name decides, and one id for two things that no name explains is refused.
    """
    position = {entry.id: at for at, entry in enumerate(target)}
    found = [position.get(entry.id, -1) for entry in source]
    found = [
        at if at >= 0 and _agree(ours, target[at]) else -1 for ours, at in zip(source, found, strict=True)
    ]
    ours_named = _by_name(source, {at for at, place in enumerate(found) if place >= 0})
    theirs_named = _by_name(target, set(found))
    for name, ours in ours_named.items():
        theirs = theirs_named.get(name, [])
        if all(_UNIVERSAL_ID.fullmatch(c.id) for c in (source[ours[0]], *(target[at] for at in theirs))):
            continue
        if theirs and len(ours) + len(theirs) > 2:
            raise UserError(
                f"the two sets of classes have other ids for {quoted(source[ours[0]].name)}, and several "
                "classes have that name. Give both sets the same ids, or each class a name of its own."
            )
        if theirs:
            found[ours[0]] = theirs[0]
    taken = set(found)
    for entry, at in zip(source, found, strict=True):
        if at < 0 and entry.id in position and position[entry.id] not in taken:
            raise UserError(
                f"the two sets of classes use the same ids for different things: {entry.id} is "
                f"{quoted(entry.name)} in one and {quoted(target[position[entry.id]].name)} in the other. "
                "If that is one class, shard both with one name for it; if two, with two ids."
            )
    return np.array(found, np.int64)


def unite(known: Sequence[Class], more: Sequence[Class]) -> tuple[list[Class], np.ndarray]:
    """`known` and then the classes that only `more` has, and the position there of each of `more`."""
    united, places = list(known), match(more, known)
    ids = {entry.id for entry in known}
    reserved = ids | {entry.id for entry in more}
    for at, entry in enumerate(more):
        if places[at] >= 0:
            old = united[places[at]]
            united[places[at]] = Class(
                old.id,
                entry.name if old.name == old.id == entry.id else old.name,
                old.frequency or entry.frequency,
                entry.description or old.description,
            )
            continue
        if entry.id in ids:  # The other list gave this number to another class.
            options = chain([entry.name], (f"{entry.name} ({number})" for number in count(2)))
            entry = replace(entry, id=next(option for option in options if option not in reserved))
            reserved.add(entry.id)
        places[at] = len(united)
        united.append(entry)
    return united, places


def _agree(ours: Class, theirs: Class) -> bool:
    """Whether two classes with one id are the same. A class that has only its id contradicts no name."""
    if ours.id in (ours.name, theirs.name) or _UNIVERSAL_ID.fullmatch(ours.id):
        return True
    return _folded(ours.name) == _folded(theirs.name)


def _by_name(classes: Sequence[Class], matched: set[int]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for at, entry in enumerate(classes):
        if at not in matched:
            places[_folded(entry.name)].append(at)
    return places


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", unescape(name)).casefold().replace("_", " ").split())
