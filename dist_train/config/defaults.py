"""The defaults that depend on the model, the size of the data set or the number of ranks."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dist_train.config.parsing import configure
from dist_train.config.schema import Config

SMALL_SET = 20_000
# Up to so many images: the share of the stages to freeze, and the rest's peak learning rate.
BY_SIZE = [(SMALL_SET, 0.8, 3e-3), (200_000, 0.4, 1e-3), (math.inf, 0.0, 5e-4)]
HEAD_MULTIPLIER = 3
WITHOUT_BATCHNORM = 1 / 20
"""Transformers and ConvNeXts lose what they know at rates that BatchNorm absorbs."""
LEAST_A_RANK = 16
"""Images of a batch. With fewer, BatchNorm's statistics are noisy and a GPU is mostly idle."""
LEAST_A_RANK_ON_LARGE_SETS = 64
POOLING_ONLY = {
    "data.min_crop_area": 1.0,
    "data.flip": False,
    "train.pairing": 0.5,
    "train.validate_every_epochs": 2,
    "train.warmup": 0.05,
    "train.learning_rate": 3e-4,
    "train.head_learning_rate": 3e-4,
}
"""For training only a ViT's pooling and classifier. Without augmentation, the trunk runs once an image."""
POOLING_SAMPLES, MOST_POOLING_EPOCHS = 7500, 20
"""The pooling has learnt what it can after one epoch and so many more images."""
RECIPE_KEYS = ("model.frozen", "train.batch_size", "train.learning_rate", "train.head_learning_rate")
"""The settings that have no value until `for_training` gives them one."""
EXACT_NEIGHBOURS = 200_000
"""Up to so many images, an exact search costs little beside embedding them."""


class ModelTraits(NamedTuple):
    batchnorm_convnet: bool
    trunk_share: float | None = None
    """The share of the stages that lie before the attention pooling, if the model has one."""


def fill(config: Config, defaults: Mapping[str, Any]) -> Config:
    """`config` with `defaults` for the settings that it has not been given."""
    return configure(
        {**defaults, **{key: value for key, value in config.given().items() if value is not None}}
    )


def for_exposure(images: int) -> dict[str, Any]:
    return {"exposure.recall": 1.0 if images <= EXACT_NEIGHBOURS else 0.95}


def for_training(config: Config, images: int, ranks: int, model: ModelTraits) -> dict[str, Any]:
    frozen, rate = next((frozen, rate) for limit, frozen, rate in BY_SIZE if images <= limit)
    head_rate = HEAD_MULTIPLIER * rate
    usual = min(max(2 ** round(math.log2(0.6 * math.sqrt(images))), 16), 1024)
    if not (config.model.pretrained or config.model.weights):
        frozen = 0.0
    else:
        frozen = model.trunk_share if model.trunk_share and images <= SMALL_SET else frozen
        frozen = frozen if config.model.frozen is None else config.model.frozen
        if model.trunk_share and frozen >= model.trunk_share:
            return POOLING_ONLY | {
                "model.frozen": frozen,
                "train.batch_size": max(32, 2 * ranks),
                "train.epochs": min(1 + math.ceil(POOLING_SAMPLES / images), MOST_POOLING_EPOCHS),
            }
        # The more stages learn, the more there is to forget.
        _, shares, rates = zip(*reversed(BY_SIZE), strict=True)
        rate = min(rate, float(np.interp(frozen, shares, rates)))
    if not model.batchnorm_convnet:
        rate *= WITHOUT_BATCHNORM
    least = LEAST_A_RANK_ON_LARGE_SETS if images > BY_SIZE[1][0] else LEAST_A_RANK
    batch_size = config.train.batch_size or max(usual, least * ranks)
    # Adam's rate follows the square root of the batch (Malladi et al., 2022).
    scale = 1.0 if config.train.batch_size else math.sqrt(batch_size / usual)
    return {
        "train.batch_size": batch_size,
        "train.learning_rate": round(scale * rate, 9),
        "train.head_learning_rate": round(scale * head_rate, 9),
        "model.frozen": frozen,
    }
