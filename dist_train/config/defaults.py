"""The defaults that depend on the model or on the size of the data set."""

import math
from collections.abc import Mapping
from typing import Any

from dist_train.config.parsing import configure
from dist_train.config.schema import Config

HEAD_RATE = 9e-3
# Up to so many images: the share of the stages to freeze, and the rest's peak learning rate.
BY_SIZE = [(20_000, 0.8, 3e-3), (200_000, 0.4, 1e-3), (math.inf, 0.0, 5e-4)]
WITHOUT_BATCHNORM = 1 / 20
"""Transformers and ConvNeXts lose what they know at rates that BatchNorm absorbs."""
EXACT_NEIGHBOURS = 200_000
"""Up to so many images, an exact search costs little beside embedding them."""


def fill(config: Config, defaults: Mapping[str, Any]) -> Config:
    """`config` with `defaults` for the settings that have no value."""
    return configure(
        {**defaults, **{key: value for key, value in config.flat().items() if value is not None}}
    )


def for_exposure(images: int) -> dict[str, Any]:
    return {"exposure.recall": 1.0 if images <= EXACT_NEIGHBOURS else 0.95}


def for_training(config: Config, images: int, has_batchnorm: bool) -> dict[str, Any]:
    frozen, rate = next((frozen, rate) for limit, frozen, rate in BY_SIZE if images <= limit)
    head_rate = HEAD_RATE * rate / BY_SIZE[0][2]
    if not (config.model.pretrained or config.model.weights):
        frozen = 0.0
    if not has_batchnorm:
        rate *= WITHOUT_BATCHNORM
    return {
        "train.batch_size": min(max(2 ** round(math.log2(0.6 * math.sqrt(images))), 16), 1024),
        "train.learning_rate": round(rate, 9),
        "train.head_learning_rate": round(head_rate, 9),
        "model.frozen": frozen,
    }
