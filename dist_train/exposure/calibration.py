"""Calibrated soft exposure: positive-unlabelled learning (Elkan & Noto, 2008) on frozen embeddings.

Each class gets a ridge score from its known positives. One logistic model, for all classes, turns
scores into the probability of being a *known* positive, and the best-scoring entries, which are nearly all
present, show what share of the positives is known. docs/method.md has the formulas.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_train.exposure import logistic
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import MISSING, Neighbours
from dist_train.exposure.prototypes import class_sums, gather
from dist_train.runtime import hardware
from sharding.labels import LabelTable
from sharding.order import uniform

SHARPNESS = 10.0
"""Of the softmax over the neighbours' similarities."""
TOP = 0.3
"""The known share is read off the best entries: this many for each known positive."""
MAX_PROBABILITY = 0.98
SAMPLE_IMAGES = 32_768
SAMPLE_ENTRIES = 200_000
"""About how many entries the logistic model sees besides the positives."""
BLOCK = 512
MAX_DIRECTIONS = 512
"""The ridge is the mean variance of at most so many directions. Wider embeddings would overfit."""


@dataclass(frozen=True)
class Calibration:
    weights: Tensor
    """[D, C], scaled so that each class's scores have unit variance."""
    centre: Tensor
    """[D] the mean smoothed vector."""
    log_priors: Tensor
    """[C] of the known positives, less their mean."""
    coefficients: Tensor
    """[5] of the logistic model."""
    known_share: float
    """ρ: the share of the true positives that are known."""

    def probabilities(self, smoothed: Tensor) -> Tensor:
        """[B, C] the probability that a class is present, given that it is not a known positive."""
        columns = _features((smoothed - self.centre) @ self.weights, self.log_priors)
        logits = columns[0] * self.coefficients[0]
        for column, coefficient in zip(columns[1:], self.coefficients[1:], strict=True):
            logits.addcmul_(column, coefficient)
        # With p = e/ρ, the probability (1 - ρ)p / (1 - ρp) is the odds of e over the odds of ρ.
        most = _logit(MAX_PROBABILITY * self.known_share)
        return logits.clamp_(max=most).sub_(_logit(self.known_share)).exp_()


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def smooth(embeddings: Embeddings, ids: np.ndarray, neighbours: Neighbours) -> Tensor:
    """[B, D] each image's vector plus a weighted mean of its neighbours'."""
    similarities = hardware.to_device(neighbours.similarities, embeddings.device)
    weights = (SHARPNESS * similarities).softmax(1).nan_to_num()  # A lone image has no neighbour.
    vectors = embeddings.vectors(np.where(neighbours.ids == MISSING, 0, neighbours.ids))
    return embeddings.vectors(ids) + (weights[..., None] * vectors).sum(1)


def sample(images: int) -> np.ndarray:
    """The images that calibration looks at: all, or one from each of `SAMPLE_IMAGES` equal stretches."""
    if images <= SAMPLE_IMAGES:
        return np.arange(images)
    edges = np.arange(SAMPLE_IMAGES + 1) * images // SAMPLE_IMAGES
    return edges[:-1] + (uniform(edges[:-1]) * np.diff(edges)).astype(np.int64)


def calibrate(
    embeddings: Embeddings, labels: LabelTable, lookup: Callable[[np.ndarray], Neighbours]
) -> Calibration:
    """Takes two passes over the embeddings, and the neighbours of `sample`."""
    ids = sample(len(embeddings))
    blocks = np.split(ids, range(BLOCK, len(ids), BLOCK))
    smoothed = torch.cat([smooth(embeddings, block, lookup(block)) for block in blocks])
    centre = smoothed.mean(0)
    ridge = _Ridge(embeddings, labels, smoothed.sub_(centre))
    log_priors = ((ridge.counts + 0.5) / len(embeddings)).log()
    log_priors -= log_priors.mean()

    rate = SAMPLE_ENTRIES / (len(ids) * labels.num_classes)
    entries = _sample_entries(ridge, blocks, smoothed.split(BLOCK), log_priors, rate)
    features, positive, weights, negative_scores = map(torch.cat, zip(*entries, strict=True))
    coefficients = logistic.fit(features, positive, weights)
    share = _known_share(features @ coefficients, positive, weights, negative_scores)
    return Calibration(ridge.weights / _deviation(ridge.variances), centre, log_priors, coefficients, share)


def _features(scores: Tensor, log_priors: Tensor) -> tuple[Tensor, ...]:
    """Five columns that broadcast to [B, C]. The log-sum-exp makes an image's classes compete."""
    rivals = scores.logsumexp(1, keepdim=True)
    return scores, scores.clamp(min=0).sqrt_(), log_priors, rivals, scores.new_ones(())


class _Ridge:
    """Ridge regression from vectors to known positives, for all classes at once."""

    def __init__(self, embeddings: Embeddings, labels: LabelTable, smoothed: Tensor) -> None:
        self.embeddings, self.labels = embeddings, labels
        self.counts = hardware.to_device(labels.positive_counts(), embeddings.device).float()
        gram = torch.zeros(embeddings.width, embeddings.width, dtype=torch.float64, device=embeddings.device)
        for _, vectors in embeddings.blocks():
            gram += vectors.T @ vectors
        gram.diagonal().add_(gram.trace() / min(embeddings.width, MAX_DIRECTIONS) + 1e-6)
        self.inverse = torch.linalg.inv(gram).float()
        self.weights = self.inverse @ class_sums(embeddings, labels).T.float()
        self.covariance = smoothed.T @ smoothed / len(smoothed)
        self.spread = self.covariance @ self.weights
        self.variances = (self.weights * self.spread).sum(0)

    def scores(self, ids: np.ndarray, smoothed: Tensor) -> Tensor:
        """[B, C] standardised scores, each known positive's as if that one label were unknown.

        A label added `own` to its class's weights, so that comes out of the score and of the variance.
        """
        raw = smoothed @ self.weights
        scores = raw / _deviation(self.variances)
        row, label = gather(self.labels.positives, ids, self.embeddings.device)
        own = self.embeddings.vectors(ids) @ self.inverse
        without = raw[row, label] - (smoothed * own).sum(1)[row]
        change = (own @ self.covariance * own).sum(1)[row] - 2 * (own[row] * self.spread.T[label]).sum(1)
        scores[row, label] = without / _deviation(self.variances[label] + change) * (self.counts[label] > 1)
        return scores


def _deviation(variances: Tensor) -> Tensor:
    return (variances.clamp(min=0) + 1e-7).sqrt()


def _sample_entries(
    ridge: _Ridge, blocks: list[np.ndarray], smoothed: tuple[Tensor, ...], log_priors: Tensor, rate: float
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For each block: the kept entries' features, truths and weights, and the verified negatives' scores.

    Every known positive is kept, and the rest the more often the higher they score.
    """
    device = log_priors.device
    generator = torch.Generator(device).manual_seed(0)
    for ids, vectors in zip(blocks, smoothed, strict=True):
        scores, known = ridge.scores(ids, vectors), hardware.to_device(ridge.labels.dense(ids), device)
        probabilities = (rate / 2 * scores.clamp(0, 5).exp_()).clamp_(max=1).masked_fill_(known > 0, 1)
        kept = (torch.rand(scores.shape, generator=generator, device=device) < probabilities).nonzero(
            as_tuple=True
        )
        features = torch.stack(
            [column.expand_as(scores)[kept] for column in _features(scores, log_priors)], 1
        )
        yield features, (known[kept] > 0).float(), 1 / probabilities[kept], scores[known < 0]


def _known_share(logits: Tensor, positive: Tensor, weights: Tensor, negative_scores: Tensor) -> float:
    best_first = logits.argsort(descending=True, stable=True)
    positive, weights = positive[best_first], weights[best_first]
    top = weights.cumsum(0) <= TOP * positive.sum()
    share = (float(positive[top].sum()) + 1) / (float(weights[top].sum()) + 2)
    # Negatives drawn at random score 0 on average. If they score higher, a model chose what to verify,
    # and it will have found the obvious positives more often than the rest: lower the odds.
    count = max(len(negative_scores), 1)
    hardness = max(float(negative_scores.sum()) / count - 2 / math.sqrt(count), 0)
    odds = share / (1 - share) * math.exp(-2 * math.tanh(2 * hardness))
    return odds / (1 + odds)
