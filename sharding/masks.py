"""Hiding labels by a protocol. The work follows the labels kept, never samples x classes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sharding import selection
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.labels import LabelTable, Rows
from sharding.output import claim, publish_derived
from sharding.selection import Scores, read_scores
from sharding.summary import Summary

_BLOCK_ENTRIES = 1 << 22
MAX_KEPT = 2_000_000_000  # 8 GB of class numbers

Masked = tuple[Rows, Rows]  # positives, negatives


def mask(
    source: str | Path,
    out: str | Path,
    protocol: str,
    keep: float | None = None,
    per_class: int | None = None,
    seed: int = 0,
    *,
    checks: int | None = None,
    scores: Path | None = None,
    onto: str | Path | None = None,
    only: Sequence[str] = (),
) -> Summary:
    """Write a data set with the images of `source` and a part of its labels.

    The labels of `onto`, an earlier mask of `source`, stay known too, except those of the class ids `only`.
    If those are given, the protocol is applied to them alone.
    """
    dataset = Dataset.open(source)
    earlier = Dataset.open(onto) if onto else None
    if earlier and (earlier.images_fingerprint, earlier.classes) != (
        dataset.images_fingerprint,
        dataset.classes,
    ):
        raise UserError(f"--onto {earlier.location} is not a mask of {dataset.location}. Give one that is.")
    ids = [entry.id for entry in dataset.classes]
    if strangers := [label for label in only if label not in ids]:
        raise UserError(f"{dataset.location} has no class {strangers[0]!r}. Give --only a class id.")
    with claim(out) as folder:
        labels = mask_labels(
            dataset.labels,
            protocol,
            keep,
            per_class,
            seed,
            checks=checks,
            scores=read_scores(scores, dataset) if scores else None,
            onto=earlier.labels if earlier else None,
            only=[ids.index(label) for label in only],
        )
        summary = Summary()
        summary.drop(sum(dataset.labels.totals()) - sum(labels.totals()), "hidden by the mask")
        return publish_derived(folder, dataset, labels, dataset.classes, summary)


def mask_labels(
    labels: LabelTable,
    protocol: str,
    keep: float | None = None,
    per_class: int | None = None,
    seed: int = 0,
    *,
    checks: int | None = None,
    scores: Scores | None = None,
    onto: LabelTable | None = None,
    only: Sequence[int] = (),
) -> LabelTable:
    """On a partly labelled table, negatives are drawn from the verified ones only."""
    if protocol not in _PROTOCOLS:
        raise UserError(f"unknown protocol {protocol!r}. Use one of {', '.join(_PROTOCOLS)}.")
    apply, needs = _PROTOCOLS[protocol]
    if scores is not None and onto:
        scores = scores.without(onto)
    given = {"--keep": keep, "--per-class": per_class, "--checks": checks, "--scores": scores}
    for flag, value in given.items():
        if (value is None) == (flag in needs):
            raise UserError(
                f"the {protocol} protocol {'needs' if flag in needs else 'does not take'} {flag}."
            )
    if keep is not None and not 0 < keep <= 1:
        raise UserError(f"--keep is {keep}. Give a share above 0 and up to 1, such as 0.1 for 10%.")
    if per_class is not None and per_class < 1:
        raise UserError(f"--per-class is {per_class}. Give 1 or more.")
    masked = apply(labels, np.random.default_rng(seed), *(given[flag] for flag in needs))
    table = LabelTable(*masked, labels.num_classes)
    return _combined(labels, table, onto, only) if onto or only else table


def _combined(truth: LabelTable, new: LabelTable, onto: LabelTable | None, only: Sequence[int]) -> LabelTable:
    if onto and onto.exhaustive:
        raise UserError("--onto is exhaustive, so it has no hidden label. Give a masked data set.")
    kept = selection.known_keys(new)
    old = selection.known_keys(onto) if onto else kept[:0]
    if only:
        kept = kept[np.isin(kept % new.num_classes, only)]
        old = old[~np.isin(old % new.num_classes, only)]
    return LabelTable(*selection.reveal(truth, np.union1d(kept, old)), new.num_classes)


def _paper(labels: LabelTable, rng: np.random.Generator, keep: float) -> Masked:
    positives = _thin(labels.positives, keep, rng)
    wanted = np.rint(np.diff(positives.offsets) * rng.uniform(1, 1.5, len(labels))).astype(np.int64)
    return positives, _draw_negatives(labels, wanted, rng)


def _random(labels: LabelTable, rng: np.random.Generator, keep: float) -> Masked:
    wanted = rng.binomial(_negatives_per_row(labels), keep)
    return _thin(labels.positives, keep, rng), _draw_negatives(labels, wanted, rng)


def _per_class(labels: LabelTable, rng: np.random.Generator, count: int) -> Masked:
    by_class = labels.transpose()
    wanted = np.full(labels.num_classes, min(count, len(labels)))
    positives, negatives = _draw(by_class.positives, wanted, rng), _draw_negatives(by_class, wanted, rng)
    return positives.transpose(len(labels)), negatives.transpose(len(labels))


def _single_positive(labels: LabelTable, rng: np.random.Generator) -> Masked:
    return _draw(labels.positives, np.ones(len(labels), np.int64), rng), Rows.empty(len(labels))


def _positives(labels: LabelTable, rng: np.random.Generator, keep: float) -> Masked:
    return _thin(labels.positives, keep, rng), Rows.empty(len(labels))


def _spot_check(labels: LabelTable, rng: np.random.Generator, count: int) -> Masked:
    images = np.full(labels.num_classes, len(labels))
    label, image = _distinct(images, images.clip(max=count), rng)
    return selection.reveal(labels, image * labels.num_classes + label)


_PROTOCOLS: dict[str, tuple[Callable[..., Masked], tuple[str, ...]]] = {
    "paper": (_paper, ("--keep",)),
    "random": (_random, ("--keep",)),
    "per-class": (_per_class, ("--per-class",)),
    "single-positive": (_single_positive, ()),
    "positives": (_positives, ("--keep",)),
    "spot-check": (_spot_check, ("--per-class",)),
    "obvious": (selection.obvious, ("--keep", "--scores")),
    "proposed": (selection.proposed, ("--keep", "--scores")),
    "likeliest": (selection.likeliest, ("--checks", "--scores")),
    "merged": (selection.merged, ("--scores",)),
}


def _thin(rows: Rows, keep: float, rng: np.random.Generator) -> Rows:
    return _draw(rows, rng.binomial(np.diff(rows.offsets), keep), rng)


def _negatives_per_row(labels: LabelTable) -> np.ndarray:
    if labels.exhaustive:
        return labels.num_classes - np.diff(labels.positives.offsets)
    return np.diff(labels.negatives.offsets)


def _draw(rows: Rows, wanted: np.ndarray, rng: np.random.Generator) -> Rows:
    """Up to `wanted[i]` entries of each row, uniformly."""

    def classes(ids: np.ndarray, row: np.ndarray, nth: np.ndarray) -> np.ndarray:
        return rows.classes[rows.offsets[ids][row] + nth]

    return _draw_blocks(np.diff(rows.offsets), wanted, rng, classes)


def _draw_negatives(labels: LabelTable, wanted: np.ndarray, rng: np.random.Generator) -> Rows:
    if not labels.exhaustive:
        return _draw(labels.negatives, wanted, rng)

    def classes(ids: np.ndarray, row: np.ndarray, nth: np.ndarray) -> np.ndarray:
        # The nth absent class is n plus the number of positives with at most n absent classes before them.
        owner, present = labels.positives.gather(ids)
        first = labels.positives.offsets[ids] - labels.positives.offsets[ids[0]]
        absent_before = present - (np.arange(len(owner)) - first[owner])
        width = labels.num_classes + 1
        return (
            nth + np.searchsorted(owner * width + absent_before, row * width + nth, side="right") - first[row]
        )

    return _draw_blocks(_negatives_per_row(labels), wanted, rng, classes)


def _draw_blocks(
    available: np.ndarray,
    wanted: np.ndarray,
    rng: np.random.Generator,
    classes: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
) -> Rows:
    wanted = np.minimum(wanted, available)
    if wanted.sum() > MAX_KEPT:
        raise UserError(
            f"this mask keeps {wanted.sum():,} labels, past the limit of {MAX_KEPT:,}. Keep fewer."
        )
    drawn = Rows.from_lengths(wanted, np.empty(wanted.sum(), np.int32))
    cuts = np.flatnonzero(np.diff(drawn.offsets[:-1] // _BLOCK_ENTRIES)) + 1
    for ids in np.split(np.arange(len(wanted)), cuts):
        row, nth = _distinct(available[ids], wanted[ids], rng)
        drawn.classes[drawn.offsets[ids[0]] : drawn.offsets[ids[-1] + 1]] = classes(ids, row, nth)
    return drawn


def _distinct(
    available: np.ndarray, wanted: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted (row, n): for each row, `wanted` distinct numbers below `available`."""
    # Redrawing repeats ends quickly only while most draws are new, so a crowded row draws what to leave out.
    crowded = 2 * wanted > available
    short = np.where(crowded, available - wanted, wanted)
    width = int(available.max()) + 1
    keys = np.zeros(0, np.int64)
    while short.any():
        row = np.repeat(np.arange(len(short)), short)
        keys = np.concatenate([keys, np.sort(row * width + rng.integers(available[row]))])
        keys.sort(kind="stable")
        repeated = np.diff(keys, prepend=-1) == 0
        short = np.bincount(keys[repeated] // width, minlength=len(short))
        keys = keys[~repeated]
    sizes = np.where(crowded, available, 0)
    everything = np.repeat(np.arange(len(sizes)) * width - (np.cumsum(sizes) - sizes), sizes) + np.arange(
        sizes.sum()
    )
    return np.divmod(np.setxor1d(keys, everything, assume_unique=True), width)
