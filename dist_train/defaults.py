"""The defaults that depend on the loss or on the size of the data set."""

from typing import Any

from dist_train.arguments import configure
from dist_train.config import Config

BY_LOSS: dict[str, dict[str, Any]] = {
    "fe": {"loss.positive_weight": 5.0},
}
OTHERWISE = {"loss.positive_weight": 1.0, "loss.beta": 5.0, "exposure.k": 10, "exposure.centre": False}


def resolve(config: Config, images: int) -> Config:
    """`config` with a value for every setting that decides the result."""
    given = {key: value for key, value in config.flat().items() if value is not None}
    batch_size = given.get("train.batch_size", 32)
    by_size = {"train.batch_size": batch_size, "train.learning_rate": 1e-3, "model.frozen_stages": 2}
    return configure(OTHERWISE | BY_LOSS.get(config.loss.name, {}) | by_size | given)
