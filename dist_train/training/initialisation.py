"""Initialising the model that a run trains."""

import logging
from pathlib import Path

import numpy as np
import torch

from dist_train.config.schema import Config
from dist_train.exposure import soft_targets
from dist_train.exposure.stage import Exposure, ExposureStage
from dist_train.models import factory, vision_language
from dist_train.models.network import Network
from dist_train.runs.folder import Run, weights_file
from dist_train.runtime.files import read_json, read_tensors
from sharding.classes import match
from sharding.dataset import Dataset
from sharding.errors import UserError

log = logging.getLogger(__name__)
ARCHITECTURE = "architecture.json"
"""In a run folder. Runs of release 0.1.0 have only `model.name`."""
NAMED = 5


def stored_network(run: Run, config: Config, classes: int, precision: torch.dtype) -> Network:
    """The run's model without its weights. Where the run describes it, its source is not needed."""
    if described := read_json(run.folder / ARCHITECTURE):
        return factory.Architecture(**described).build(classes, precision)
    return factory.create(config.model.name, classes, config.data.image_size, precision, pretrained=False)


def new_network(config: Config, dataset: Dataset, precision: torch.dtype) -> Network:
    """With the weights that the config names. Its classifier is left to `init_head`."""
    model = config.model
    _earlier_run(config)
    torch.manual_seed(config.train.seed)
    return factory.create(
        model.name,
        len(dataset.classes),
        config.data.image_size,
        precision,
        pretrained=model.pretrained,
        weights=weights_file(model.weights),
    )


def init_head(network: Network, stage: ExposureStage, exposure: Exposure, embedded: bool) -> None:
    """Start each class at its prevalence, at what the teacher says of it, or as an earlier run left it.

    `embedded` says that the backbone's embeddings cost little, whether or not the loss needs them.
    """
    config, dataset = stage.config, stage.dataset
    shares = exposure.prevalences
    if shares is None:
        shares = (dataset.labels.positive_counts() + 1) / (len(dataset) + 2)
    bias, weight = torch.from_numpy(np.log(shares / (1 - shares))), None
    if _is_backbone(config) and (embedded or exposure.prevalences is not None):
        bias, weight = soft_targets.linear_classifier(stage.teacher, stage.embeddings, bias)
    network.init_head(bias, weight)
    if earlier := _earlier_run(config):
        rows = match(dataset.classes, earlier.classes())
        _carry_over(network, earlier, rows)
        if new := [entry.name for entry, row in zip(dataset.classes, rows, strict=True) if row < 0]:
            more = f" and {len(new) - NAMED:,} more" if len(new) > NAMED else ""
            log.info(f"Classes that are new since {earlier.folder}: {', '.join(new[:NAMED])}{more}")


def _is_backbone(config: Config) -> bool:
    """Whether the model begins as the vision-language backbone, so that both have one embedding space."""
    model, exposure = config.model, config.exposure
    same = (model.name, model.weights) == (exposure.backbone, exposure.weights)
    return same and model.pretrained and bool(vision_language.find(model.name))


def _earlier_run(config: Config) -> Run | None:
    if not config.model.weights or not Path(config.model.weights).expanduser().is_dir():
        return None
    run = Run(config.model.weights)
    # The name's tag matters as well: it decides how pixels are normalised.
    if (name := run.describe()["settings"]["model.name"]) != config.model.name:
        raise UserError(
            f"model.weights={run.folder} is a {name}, not a {config.model.name}. Add model.name={name}."
        )
    return run


@torch.no_grad()
def _carry_over(network: Network, earlier: Run, rows: np.ndarray) -> None:
    """Copy what the classifier had learnt. `rows` is [C]: each class's row in the earlier run, or -1."""
    stored, shared = read_tensors(earlier.weights), rows >= 0
    for name, layer in network.last_layers().items():
        for key, parameter in layer.named_parameters(name):
            parameter[torch.from_numpy(shared)] = stored[key][rows[shared]]
