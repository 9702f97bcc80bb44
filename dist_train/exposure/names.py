"""What a vision-language model makes of the classes' names and descriptions."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_train.config.schema import ExposureConfig
from dist_train.models import vision_language
from dist_train.models.vision_language import VisionLanguageModel
from dist_train.runtime import hardware
from dist_train.runtime.world import World
from sharding.classes import Class
from sharding.order import split_range
from sharding.progress import progress

log = logging.getLogger(__name__)
TEMPLATES = ("a photo of a {}.", "a photo containing a {}.", "{}")
CLASSES_A_BATCH = 8


def text_model(exposure: ExposureConfig) -> VisionLanguageModel | None:
    return vision_language.find(exposure.backbone) if exposure.names else None


def prompts(entry: Class) -> list[str]:
    """An ensemble of prompts (Radford et al., 2021). A description weighs as much as the name."""
    texts = [entry.name, *filter(None, [entry.description])]
    return [template.format(text) for text in texts for template in TEMPLATES]


def embed_names(model: VisionLanguageModel, classes: Sequence[Class], world: World) -> Tensor:
    """[C, D] the mean embedding of each class's prompts. All ranks share the work."""
    log.info(f"Embedding {len(classes):,} class names")
    precision = hardware.fastest_float(world.device)
    encode = world.main_first(lambda: model.text_encoder(world.device, precision))
    starts = range(0, len(classes), CLASSES_A_BATCH)

    def embed_own() -> list[Tensor]:
        own, means = split_range(starts, world.rank, world.size), []
        with progress("Names", len(own), show=world.is_main) as advance:
            for start in own:
                texts = [prompts(entry) for entry in classes[start : start + CLASSES_A_BATCH]]
                vectors = encode([text for some in texts for text in some]).cpu()
                means += [some.mean(0) for some in vectors.split([len(some) for some in texts])]
                advance(1)
        return means

    return torch.stack([mean for part in world.gather(embed_own) for mean in part])
