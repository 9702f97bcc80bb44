"""Holding out images for validation, by stratified sampling. The images stay where they are."""

from pathlib import Path

import numpy as np

from sharding.dataset import Dataset
from sharding.digests import first_copies
from sharding.errors import UserError
from sharding.labels import LabelTable, Rows
from sharding.merge import shared_index
from sharding.output import claim, publish
from sharding.overlay import Layer, overlay
from sharding.storage import Location
from sharding.summary import Summary

_MAX_TRIES = 64  # pictures that are looked at to bring one class to the other side


def split(
    source: str | Path, out_train: str | Path, out_val: str | Path, val_share: float = 0.2, seed: int = 0
) -> list[Summary]:
    """The summaries of the training set and of the validation set."""
    if not 0 < val_share < 1:
        raise UserError(f"--val-share is {val_share}. Give a share between 0 and 1, such as 0.2.")
    places = [Path(str(Location.parse(out))) for out in (out_train, out_val)]
    if places[0].is_relative_to(places[1]) or places[1].is_relative_to(places[0]):
        raise UserError("--out-train and --out-val overlap. Give two separate folders.")
    dataset = Dataset.open(source)
    with claim(out_train) as train, claim(out_val) as val:
        held = hold_out(dataset.labels, first_copies(dataset.digests), val_share, seed)
        has_positives, summaries = dataset.labels.positive_counts() > 0, []
        for folder, ids in (train, np.flatnonzero(~held)), (val, np.flatnonzero(held)):
            labels, summary = dataset.labels.take(ids), Summary()
            lost = has_positives & (labels.positive_counts() == 0)
            summary.note(int(lost.sum()), "classes whose positives are all on the other side")
            index = shared_index(folder, [dataset], [ids], dataset.names(ids), summary)
            summaries.append(publish(folder, index, labels, dataset.classes, summary))
        return summaries


def hold_out(labels: LabelTable, first: np.ndarray, share: float, seed: int) -> np.ndarray:
    """bool [N]: the validation side. Samples with the same `first` copy stay together, as a picture."""
    is_first = first == np.arange(len(first))
    pictures = (np.cumsum(is_first) - 1)[first]
    sizes = np.bincount(pictures)
    if len(sizes) < 2:
        raise UserError("a data set needs two different images to be split. Add more.")
    positives = LabelTable(labels.positives, Rows.empty(len(labels)), labels.num_classes)
    if len(sizes) < len(labels):
        positives = overlay([Layer(positives, rows=pictures)], len(sizes), labels.num_classes).labels
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(sizes))
    sides = _Sides(positives, _stratified(positives, order, share, rng.random()))
    sides.spread_classes(np.argsort(order))
    sides.restore_size(order, sizes, min(max(round(share * len(labels)), 1), len(labels) - 1))
    if sides.held.all() or not sides.held.any():
        sides.move(order[0])
    return sides.held[pictures]


def _stratified(labels: LabelTable, order: np.ndarray, share: float, phase: float) -> np.ndarray:
    """Line the pictures up by their rarest class, and take them at even steps."""
    rarity = np.argsort(np.argsort(labels.positive_counts(), kind="stable")).astype(np.int32)
    rows, strata = labels.positives, np.full(len(labels), labels.num_classes)
    filled = np.flatnonzero(np.diff(rows.offsets))
    strata[filled] = np.minimum.reduceat(rarity[rows.classes], rows.offsets[filled])
    line = order[np.argsort(strata[order].astype(np.min_scalar_type(labels.num_classes)), kind="stable")]
    held = np.zeros(len(labels), bool)
    held[line] = np.diff(np.floor(share * np.arange(len(line) + 1) + phase)) > 0
    return held


class _Sides:
    """Which pictures are held out, and how many on each side have each class."""

    def __init__(self, labels: LabelTable, held: np.ndarray) -> None:
        self.rows, self.held = labels.positives, held
        self.totals = labels.positive_counts()
        val = self.rows.take(np.flatnonzero(held)).counts(labels.num_classes)
        self.counts = np.stack([self.totals - val, val])

    def spread_classes(self, luck: np.ndarray) -> None:
        """Bring a picture of each class to the side that has none, if no other class loses its last there."""
        lacking = (self.counts.min(0) == 0) & (self.totals > 1) | (self.counts[0] == 0) & (self.totals == 1)
        entries = np.flatnonzero(lacking[self.rows.classes])
        owners = np.searchsorted(self.rows.offsets, entries, side="right") - 1
        classes = self.rows.classes[entries]
        order = np.lexsort((luck[owners], classes))
        owners, classes = owners[order], classes[order]
        for cls in np.flatnonzero(lacking)[np.argsort(self.totals[lacking], kind="stable")]:
            own = owners[slice(*np.searchsorted(classes, np.array([cls, cls + 1], classes.dtype)))]
            if not self.counts[:, cls].all():
                free = next((picture for picture in own[:_MAX_TRIES] if self._is_free(picture)), None)
                if free is not None:
                    self.move(free)

    def restore_size(self, order: np.ndarray, sizes: np.ndarray, wanted: int) -> None:
        """Move pictures that no class depends on, until `wanted` images are held out."""
        excess = int(sizes[self.held].sum()) - wanted
        for picture in order[self.held[order] == (excess > 0)]:
            if not excess:
                break
            if sizes[picture] <= abs(excess) and self._is_free(picture):
                excess -= int(np.sign(excess) * sizes[picture])
                self.move(picture)

    def move(self, picture: int) -> None:
        side, classes = int(self.held[picture]), self._classes(picture)
        self.counts[side, classes] -= 1
        self.counts[1 - side, classes] += 1
        self.held[picture] = not side

    def _is_free(self, picture: int) -> bool:
        """Whether its side keeps all classes without it. A class's only picture belongs in training."""
        side, classes = int(self.held[picture]), self._classes(picture)
        return not ((self.counts[side, classes] == 1) & (self.totals[classes] > side)).any()

    def _classes(self, picture: int) -> np.ndarray:
        return self.rows.classes[self.rows.offsets[picture] : self.rows.offsets[picture + 1]]
