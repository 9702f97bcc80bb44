"""The defaults that depend on the loss, the model or the size of the data set."""

import math
from typing import Any

from dist_train import model
from dist_train.arguments import configure
from dist_train.config import Config

HEAD_RATE = 9e-3
# Up to so many images: the share of the stages to freeze, and the rest's peak learning rate.
BY_SIZE = [(20_000, 0.8, 3e-3), (200_000, 0.4, 1e-3), (math.inf, 0.0, 5e-4)]
WITHOUT_BATCHNORM = 1 / 20
"""Transformers and ConvNeXts lose what they know at rates that BatchNorm absorbs."""
EXACT_NEIGHBOURS = 200_000
"""Up to so many images, an exact search costs little beside embedding them."""


def resolve(config: Config, images: int) -> Config:
    """`config` with a value for every setting that decides the result."""
    given = {key: value for key, value in config.flat().items() if value is not None}
    return configure(_by_loss(config.loss.name) | _recipe(config, images) | given)


def _by_loss(name: str) -> dict[str, Any]:
    return {"loss.beta": 5.0 if name == "se-i" else 10.0, "exposure.centre": not name.startswith("se")}


def _recipe(config: Config, images: int) -> dict[str, Any]:
    frozen, rate = next((frozen, rate) for limit, frozen, rate in BY_SIZE if images <= limit)
    head_rate = HEAD_RATE * rate / BY_SIZE[0][2]
    if not (config.model.pretrained or config.model.weights):
        frozen = 0.0
    if not model.has_batchnorm(config.model.name):
        rate *= WITHOUT_BATCHNORM
    return {
        "train.batch_size": min(max(2 ** round(math.log2(0.6 * math.sqrt(images))), 16), 1024),
        "train.learning_rate": round(rate, 9),
        "train.head_learning_rate": round(head_rate, 9),
        "model.frozen": frozen,
        "exposure.recall": 1.0 if images <= EXACT_NEIGHBOURS else 0.95,
    }
