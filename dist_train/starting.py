"""The model as a run begins with it."""

import numpy as np
import torch

from dist_train import model
from dist_train.config import Config
from sharding.dataset import Dataset


def starting_network(config: Config, dataset: Dataset, precision: torch.dtype, fresh: bool) -> model.Network:
    """The model to train. Unless it is `fresh`, stored weights will replace its own."""
    torch.manual_seed(config.train.seed)
    network = model.create(
        config.model.name,
        len(dataset.classes),
        config.data.image_size,
        precision,
        pretrained=config.model.pretrained and fresh,
        weights=config.model.weights if fresh else None,
    )
    priors = (dataset.labels.positive_counts() + 1) / (len(dataset) + 2)
    network.start_at(torch.from_numpy(np.log(priors / (1 - priors))))
    network.freeze(config.model.frozen or 0)
    return network
