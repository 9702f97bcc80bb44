"""Initialising the model that a run trains."""

from pathlib import Path

import numpy as np
import torch

from dist_train.config.schema import Config
from dist_train.models import factory
from dist_train.models.network import Network
from dist_train.runs.folder import Run, weights_file
from dist_train.runtime.files import read_tensors
from sharding.classes import match
from sharding.dataset import Dataset
from sharding.errors import UserError


def starting_network(config: Config, dataset: Dataset, precision: torch.dtype, fresh: bool) -> Network:
    """The model to train. Unless it is `fresh`, stored weights will replace its own."""
    earlier = _earlier_run(config) if fresh else None
    torch.manual_seed(config.train.seed)
    network = factory.create(
        config.model.name,
        len(dataset.classes),
        config.data.image_size,
        precision,
        pretrained=config.model.pretrained and fresh,
        weights=weights_file(config.model.weights) if fresh else None,
    )
    priors = (dataset.labels.positive_counts() + 1) / (len(dataset) + 2)
    network.init_head(torch.from_numpy(np.log(priors / (1 - priors))))
    if earlier:
        _carry_over(network, earlier, match(dataset.classes, earlier.classes()))
    network.freeze(config.model.frozen or 0)
    return network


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
