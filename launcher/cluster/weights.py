"""Fetching and checking a job's weights before it waits for nodes, which may have no network."""

from contextlib import suppress

import torch

from dist_train import losses
from dist_train.config.parsing import configure
from dist_train.config.schema import Config
from dist_train.models import factory, vision_language
from dist_train.runs.folder import Run, weights_file
from sharding.errors import UserError
from sharding.manifest import Manifest
from sharding.storage import Location


def fetch(config: Config) -> list[str]:
    """Bring all that the job would download into the Hugging Face cache, and return the models' names."""
    run = Run(config.run.dir) if config.run.dir else None
    if run and run.has_progress():
        given = {key: value for key, value in config.given().items() if value is not None}
        config = configure(run.defaults_taken() | given)
    model, exposure, names = config.model, config.exposure, []
    if not (run and run.has_progress()):  # A checkpoint holds all of the model.
        _fetch(model.name, config.data.image_size, model.weights, model.pretrained, text=False)
        names.append(model.name)
    if losses.named(config.loss.name).needs and _may_have_unknowns(config.data.train):
        _fetch(exposure.backbone, exposure.image_size, exposure.weights, True, text=exposure.names)
        names.append(exposure.backbone)
    return list(dict.fromkeys(names))


def _fetch(name: str, image_size: int, setting: str | None, pretrained: bool, text: bool) -> None:
    file, paired = weights_file(setting), vision_language.find(name)
    if paired and (text or (pretrained and not file)):
        paired.file(vision_language.WEIGHTS)
    if paired and text:
        paired.file(vision_language.TOKENIZER)
    if file or (pretrained and not paired):
        factory.create(name, 0, image_size, torch.float32, pretrained=pretrained, weights=file)
    else:
        factory.outline(name, image_size)


def _may_have_unknowns(location: str | None) -> bool:
    with suppress(UserError):  # The data set may lie only on the nodes.
        return not (location and Manifest.read(Location.parse(location)).labels.exhaustive)
    return True
