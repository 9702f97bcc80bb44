"""Two models on one data set, compared on what is a fair test of both."""

from pathlib import Path
from typing import Any

import numpy as np

from dist_train.evaluation.scorecard import Scorecard
from dist_train.inference.trained import TrainedModel
from sharding.errors import UserError


def compare(
    trained: TrainedModel, rival: TrainedModel, data: str | Path, min_support: int, threshold: float | None
) -> tuple[Scorecard, dict[str, Any]]:
    """`trained`'s scorecard, and its gain on the classes that both have and images that neither saw."""
    ours, theirs = (model.evaluator(data, min_support, threshold) for model in (trained, rival))
    shared = (ours.columns >= 0) & (theirs.columns >= 0)
    if not shared.any():
        raise UserError(
            f"{trained.run.folder} and {rival.run.folder} share no class of {data}. Evaluate each by itself."
        )
    seen = [one.seen for one in (ours, theirs) if one.seen is not None]
    basis = ours.basis_for(shared, np.logical_or.reduce(seen) if len(seen) else None)
    found = ours.collect(trained.network, basis), theirs.collect(rival.network, basis)
    first, second = (ours.score(entries, basis) for entries in found)
    gain = first.gain_over(second)
    assert gain
    return ours.score(found[0], ours.basis), gain | {
        "gain_classes": first.summary["classes_scored"],
        "gain_images": first.summary["images"],
        "gain_on_training_images": first.summary["scored_on_training_images"],
    }
