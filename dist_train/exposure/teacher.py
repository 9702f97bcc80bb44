"""The teacher: a score for every image and class, from the class's name and from its known positives.

A *view* is the frozen backbone's embedding of the whole image or of one region. A class has two linear
scorers on views: its name's text embedding, and the linear discriminant (LDA) of its positives against all
images. An image's score blends the whole with its best region, as in multiple-instance learning. A name is
trusted as far as it finds the known positives. docs/method.md has the formulas.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_train.runtime.hardware import linear
from dist_train.runtime.world import World


class Constants(NamedTuple):
    """docs/accuracy.md says how they were chosen."""

    whole_share: float = 0.4
    """Of the whole image in a score. The best region has the rest."""
    background: float = 3.0
    """The logit of "none of the classes" among the names, which lets a set have a single class."""
    ridge: float = 1.0
    """Added to the covariance's diagonal, in mean variances."""
    rounds: int = 2
    """The first averages all regions of the positives. Later ones attend to those that show the class."""
    negatives_prior: float = 20.0
    """With so many verified negatives, a class is contrasted half with them and half with all images."""
    name_weight: float = 2.5
    """Of a fully trusted name, beside 1 for the labels."""
    max_trust: float = 1.2
    trust_prior: float = 4.0
    """The other classes' usual trust counts as much as so many of a class's own positives."""
    doubt: float = 0.7
    """Standard errors by which a name's success is discounted."""


CONSTANTS = Constants()
ENTRIES_AT_ONCE = 256


class Block(NamedTuple):
    """Some images, and their positives (or negatives) as [P] positions among them and [P] classes."""

    views: Tensor
    """[B, V, D]"""
    rows: Tensor
    labels: Tensor

    def entries(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.rows.split(ENTRIES_AT_ONCE), self.labels.split(ENTRIES_AT_ONCE), strict=True)


Blocks = Callable[[], Iterator[Block]]
"""Yields this rank's share of some images, anew at each call."""


@dataclass(frozen=True)
class Teacher:
    centre: Tensor
    """[V, D] the mean of each view."""
    covariance: Tensor
    """[D, D] of the regions."""
    inverse: Tensor
    """[D, D] of the covariance with its ridge."""
    names: Tensor
    """[C, D], or [0, D] without names. Scaled, like `prototypes`, to scores of variance 1."""
    references: Tensor
    """[C, D] what the positives are contrasted with, whitened: 0 for all images, or the negatives' mean."""
    prototypes: Tensor
    """[C, D] the last round's `sums`."""
    sums: Tensor
    """[rounds, C, D] of what each class's positives contribute."""
    weights: Tensor
    """[rounds, C, 2] of the name's score and the prototype's."""
    moments: Tensor
    """[2, C, 2] the mean and standard deviation of both scores."""
    trust: Tensor
    """[C] 0 for a name that says nothing, and 1 for one that does as well as the labels."""

    def scores(self, views: Tensor) -> Tensor:
        """[B, C], with mean 0 and variance 1 in each class."""
        return self._combined(self._both(views - self.centre))

    def held_out_scores(self, block: Block) -> Tensor:
        """`scores`, with each known positive's as if that one label were unknown (leave-one-out)."""
        return self._combined(self._both_held_out(block))

    def directions(self) -> Tensor:
        """[C, D] a linear stand-in for `scores`."""
        name, label = self.weights[-1].split(1, 1)
        return label * self.prototypes + (name * self.names if len(self.names) else 0)

    def _combined(self, both: Tensor) -> Tensor:
        mean, deviation = self.moments
        return ((both - mean) * (self.weights[-1] / deviation)).sum(2)

    def _both(self, centred: Tensor) -> Tensor:
        """[B, C, 2] by name and by prototype. In each view, the names compete through a softmax."""
        by_label = _blend(linear(centred, self.prototypes))
        if not len(self.names):
            return torch.stack([torch.zeros_like(by_label), by_label], 2)
        logits = linear(centred, self.names)
        rivals = logits.logsumexp(2, keepdim=True)
        rivals = rivals.logaddexp(torch.full_like(rivals, CONSTANTS.background))
        return torch.stack([_blend(logits.sub_(rivals)), by_label], 2)

    def _both_held_out(self, block: Block) -> Tensor:
        centred = block.views - self.centre
        both = self._both(centred)
        for rows, labels in block.entries():
            views = centred[rows]
            own = self._contributions(views, labels, len(self.sums) - 1)
            without = self._scaled(self.sums[-1, labels] - own)
            both[rows, labels, 1] = _blend(views @ without[..., None])[:, 0]
        return both

    def _contributions(self, centred: Tensor, labels: Tensor, rounds: int) -> Tensor:
        """[P, D] what each positive adds to its class's sum after so many rounds.

        Its regions are weighed by the class's other positives, so that it cannot vouch for itself.
        """
        regions = _regions(centred)
        own = regions.mean(1) @ self.inverse - self.references[labels]
        for sums, weights in zip(self.sums[:rounds], self.weights[:rounds], strict=True):
            name, label = weights[labels].split(1, 1)
            query = label * self._scaled(sums[labels] - own)
            query = self._scaled(query + name * self.names[labels] if len(self.names) else query)
            own = ((query[:, None] @ regions.mT).softmax(2) @ regions)[:, 0] @ self.inverse
            own -= self.references[labels]
        return own

    def _scaled(self, weights: Tensor) -> Tensor:
        return (
            weights / ((weights @ self.covariance * weights).sum(1, keepdim=True).clamp(min=0) + 1e-6).sqrt()
        )


def fit(
    sample: Blocks,
    labelled: Blocks,
    refuted: Blocks,
    shape: tuple[int, int, int],
    names: Tensor | None,
    world: World,
) -> Teacher:
    """From a random `sample` of the images, and all with a positive (`labelled`) or negative (`refuted`).

    `shape` is V, D and C. Every pass only adds up sums, which the ranks exchange. All call it.
    """
    views, width, classes = shape
    teacher = _with_references(_whitening(sample, views, width, classes, world), refuted, world)
    if names is not None:
        teacher = replace(teacher, names=teacher._scaled(names))
    for _ in range(CONSTANTS.rounds if views > 1 else 1):
        teacher = _weighed(_with_prototypes(teacher, labelled, world), sample, world)
    return teacher


def _regions(views: Tensor) -> Tensor:
    """Where a backbone has no regions, the whole image is the only one."""
    return views[:, 1:] if views.shape[1] > 1 else views


def _blend(scores: Tensor) -> Tensor:
    """[B, V, C] to [B, C]."""
    return _regions(scores).amax(1).lerp_(scores[:, 0], CONSTANTS.whole_share)


def _whitening(sample: Blocks, views: int, width: int, classes: int, world: World) -> Teacher:
    """A teacher that knows only the views' means and covariance."""

    def add_up() -> list[Tensor]:
        count, whole, region, gram = _zeros(world, (), (width,), (width,), (width, width))
        for block in sample():
            regions = _regions(block.views)
            count += len(regions)
            whole += block.views[:, 0].sum(0)
            region += regions.mean(1).sum(0)
            some = regions[:, ::3].flatten(0, 1)  # Adjacent regions are much alike.
            gram += some.T @ some * (len(regions) / len(some))
        return [count, whole, region, gram]

    count, *sums = world.add_up(add_up)
    whole, region, gram = (total / count for total in sums)
    covariance = gram - region.outer(region)
    ridge = CONSTANTS.ridge * covariance.trace().clamp(min=0) / width + 1e-8
    inverse = torch.linalg.inv(covariance + ridge * torch.eye(width, device=world.device))
    centre = torch.stack([whole, *[region] * (views - 1)])
    table = classes, width
    empty = _zeros(world, (0, width), table, table, (0, *table), (0, classes, 2), (0,), (0,))
    return Teacher(*(tensor.float() for tensor in (centre, covariance, inverse, *empty)))


def _with_references(teacher: Teacher, refuted: Blocks, world: World) -> Teacher:
    """A class may have been checked on one kind of image only, and must not come to mean that kind.

    So its positives are contrasted with its negatives, as far as those differ from all images (James-Stein).
    """
    classes, width = teacher.references.shape

    def add_up() -> list[Tensor]:
        counts, sums, squares = _zeros(world, (classes,), (classes, width), (classes,))
        for block in refuted():
            means = _regions(block.views - teacher.centre).mean(1)
            lengths = (means @ teacher.inverse * means).sum(1)
            for rows, labels in block.entries():
                counts += labels.bincount(minlength=classes)
                sums.index_add_(0, labels, means[rows].double())
                squares.index_add_(0, labels, lengths[rows].double())
        return [counts, sums, squares]

    counts, sums, squares = world.add_up(add_up)
    whitened = sums @ teacher.inverse.double()
    shrinkage = (1 - squares / ((whitened * sums).sum(1) + 1e-12)).clamp(min=0)
    references = whitened * (shrinkage / (counts + CONSTANTS.negatives_prior))[:, None]
    return replace(teacher, references=references.float())


def _with_prototypes(teacher: Teacher, labelled: Blocks, world: World) -> Teacher:
    def add_up() -> list[Tensor]:
        (sums,) = _zeros(world, teacher.prototypes.shape)
        for block in labelled():
            centred = block.views - teacher.centre
            for rows, labels in block.entries():
                own = teacher._contributions(centred[rows], labels, len(teacher.sums))
                sums.index_add_(0, labels, own.double())
        return [sums]

    sums = world.add_up(add_up)[0].float()
    return replace(teacher, sums=torch.cat([teacher.sums, sums[None]]), prototypes=teacher._scaled(sums))


def _weighed(teacher: Teacher, sample: Blocks, world: World) -> Teacher:
    """Trust is the name's lift over the prototype's: their standardised means on the known positives."""
    classes, named = len(teacher.prototypes), bool(len(teacher.names))

    def add_up() -> list[Tensor]:
        totals = _zeros(world, (), (classes, 2), (classes, 2), (classes,), (classes, 2), (classes,))
        images, first, second, cross, on_positives, positives = totals
        for block in sample():
            both = teacher._both_held_out(block).double()
            images += len(both)
            first += both.sum(0)
            second += both.square().sum(0)
            cross += both.prod(2).sum(0)
            on_positives.index_add_(0, block.labels, both[block.rows, block.labels])
            positives += block.labels.bincount(minlength=classes)
        return totals

    images, first, second, cross, on_positives, positives = world.add_up(add_up)
    mean = first / images
    deviation = (second / images - mean**2).clamp(min=0).sqrt() + 1e-6
    usable = torch.stack([positives > 0, positives > 1], 1)  # A lone positive has no other to be scored by.
    lifts = (on_positives - positives[:, None] * mean) / deviation * usable
    usual = ((lifts / positives.clamp(min=1)[:, None]).sum(0) + 1) / (usable.sum(0) + 1)
    by_name = lifts[:, 0] - CONSTANTS.doubt * positives.sqrt() + CONSTANTS.trust_prior * usual[0]
    by_label = lifts[:, 1].clamp(min=0) + CONSTANTS.trust_prior * usual[1].clamp(min=0.1)
    trust = (by_name / by_label).clamp(0, CONSTANTS.max_trust) * named

    label = teacher.sums[-1].any(1).double()
    name = torch.where(label > 0, CONSTANTS.name_weight * trust**2, float(named))
    correlation = (cross / images - mean.prod(1)) / deviation.prod(1)
    spread = (name**2 + label**2 + 2 * name * label * correlation).clamp(min=1e-6).sqrt()
    weights = torch.stack([name, label], 1) / spread[:, None]
    return replace(
        teacher,
        weights=torch.cat([teacher.weights, weights.float()[None]]),
        moments=torch.stack([mean, deviation]).float(),
        trust=trust.float(),
    )


def _zeros(world: World, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.zeros(shape, dtype=torch.float64, device=world.device) for shape in shapes]
