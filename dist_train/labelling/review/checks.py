"""The questions in a file, matched to a data set and put in the order in which a person sees them."""

import hashlib
from dataclasses import dataclass

import numpy as np
import polars as pl

from dist_train.labelling.review.check_file import CheckFile, Pair
from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.errors import UserError, quoted
from sharding.importers.image_names import ImageNames
from sharding.importers.lookup import AMBIGUOUS, lookup, plain, text


@dataclass(frozen=True)
class Check:
    """Whether one image shows one class."""

    pair: Pair
    sample: int
    cls: int
    rows: list[int]  # of the file, which may ask more than once
    answer: bool | None


def find_checks(file: CheckFile, dataset: Dataset) -> list[Check]:
    """By class, and then in the order of the file. An audit is shuffled, as its order may tell scores."""
    pairs = file.pairs()
    images = ImageNames(dataset.names(np.arange(len(dataset))), dataset.location)
    samples = dict(images.find(text([image for image, _ in pairs]).unique()).iter_rows())
    exact, folded = _spellings(dataset.classes)
    found: dict[tuple[int, int], tuple[Pair, list[int]]] = {}
    for (image, label), rows in pairs.items():
        sample, cls = samples[image], exact.get(label, folded.get(label.lower()))
        for kind, name, at in ("image", image, sample), ("class", label, cls):
            if at is None or at == AMBIGUOUS:
                how_many = "no" if at is None else "more than one"
                raise UserError(
                    f"{file.place(rows[0])}: {dataset.location} has {how_many} "
                    f"{kind} {quoted(name)}. Give as --data the data set that the file was made from."
                )
        assert cls is not None
        found.setdefault((sample, cls), ((image, label), []))[1].extend(rows)
    checks = [Check(pair, *key, rows, file.answer(rows)) for key, (pair, rows) in found.items()]
    if file.is_audit:
        checks.sort(key=lambda check: hashlib.sha256(repr(check.pair).encode()).digest())
    return sorted(checks, key=lambda check: (dataset.classes[check.cls].name.casefold(), check.cls))


def known_examples(checks: list[Check], dataset: Dataset, count: int) -> dict[int, list[int]]:
    """For each class in `checks`, up to `count` known positives that are not in question themselves.

    Images with few labels come first, as the class is more likely to be their subject.
    """
    asked: dict[int, list[int]] = {}
    for check in checks:
        asked.setdefault(check.cls, []).append(check.sample)
    positives = dataset.labels.positives
    by_class, examples = positives.transpose(len(dataset.classes)), {}
    for cls, samples in asked.items():
        known = np.setdiff1d(by_class.gather(np.array([cls]))[1], samples)
        examples[cls] = known[np.argsort(positives.lengths(known), kind="stable")[:count]].tolist()
    return examples


def _spellings(classes: list[Class]) -> tuple[dict[str, int], dict[str, int]]:
    """Positions by id or name: as written, and in lower case."""
    words = pl.DataFrame({"id": text([c.id for c in classes]), "name": text([c.name for c in classes])})
    exact, folded = (
        dict(lookup(*words.select(spelled)).iter_rows())
        for spelled in (plain(pl.all()), plain(pl.all()).str.to_lowercase())
    )
    return exact, folded
