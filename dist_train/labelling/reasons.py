"""The neighbouring images and related classes behind a suggestion, in words."""

import numpy as np
import torch

from dist_train.exposure.neighbours.index import MISSING
from dist_train.exposure.stage import ExposureStage
from sharding.labels import Rows
from sharding.order import uniform

NAMED = 3
"""Images, and classes, that a reason names."""
MAX_EXAMPLES = 1000
"""About how many of a class's positives are searched for the closest."""
BLOCK = 1 << 20


def explain(entries: np.ndarray, stage: ExposureStage) -> list[str]:
    """A few sentences for each of a shortlist's entries. Quantiser in brackets are cosine similarities."""
    if not len(entries):
        return []
    neighbours = stage.lookups(entries["image"]).ids
    prototypes = stage.prototypes.cpu().numpy()
    closest = _closest_examples(entries, stage)
    reasons = []
    for image, label, near, examples in zip(
        entries["image"], entries["label"], neighbours, closest, strict=True
    ):
        near = near[near != MISSING]
        votes = stage.dataset.labels.dense(near)[:, label]
        sentences = [
            f"Of its {len(near)} nearest images, {(votes > 0).sum()} are labelled present "
            f"and {(votes < 0).sum()} absent."
        ]
        if examples:
            sentences.append(f"Closest known examples: {examples}.")
        for place, ids in (("this image", np.array([image])), ("its neighbours", near)):
            others = np.setdiff1d(stage.dataset.labels.positives.gather(ids)[1], label)
            names = [stage.dataset.classes[other].name for other in others]
            if related := _listed(names, prototypes[others] @ prototypes[label]):
                sentences.append(f"Related classes on {place}: {related}.")
                break
        reasons.append(" ".join(sentences))
    return reasons


def _closest_examples(entries: np.ndarray, stage: ExposureStage) -> list[str]:
    """Where few labels are known, an image's own neighbours seldom include one of the class."""
    dataset, embeddings = stage.dataset, stage.embeddings
    wanted = np.isin(np.arange(len(dataset.classes)), entries["label"])
    rates = wanted * MAX_EXAMPLES / np.maximum(dataset.labels.positive_counts(), 1)
    owners, classes = _sample(dataset.labels.positives, rates)
    found = [""] * len(entries)
    for label in np.unique(classes):
        examples = owners[classes == label]
        vectors, names = embeddings.vectors(examples), dataset.names(examples)
        for at in np.flatnonzero(entries["label"] == label):
            image = entries["image"][[at]]
            similarities = torch.mv(vectors, embeddings.vectors(image)[0]).cpu().numpy()
            found[at] = _listed(names, np.where(examples == image, 0, similarities))
    return found


def _sample(rows: Rows, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images and classes of entries, each kept at its class's rate."""
    kept = []
    for start in range(0, len(rows.classes), BLOCK):
        places = np.arange(start, min(start + BLOCK, len(rows.classes)))
        kept.append(places[uniform(places) < rates[rows.classes[places]]])
    places = np.concatenate(kept)
    return np.searchsorted(rows.offsets, places, side="right") - 1, rows.classes[places]


def _listed(names: list[str], similarities: np.ndarray) -> str:
    best = np.argsort(-similarities, kind="stable")[:NAMED]
    return ", ".join(f"{names[at]} ({similarities[at]:.2f})" for at in best if similarities[at] >= 0.005)
