"""A linear classifier on the backbone's embeddings, trained with the product's losses and evidence."""

from contextlib import ExitStack

import numpy as np
import torch

from dist_train import losses
from dist_train.exposure.stage import ExposureStage, open_stage
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training import optimiser
from dist_train.training.context import resolve
from sharding.dataset import Dataset
from sharding.order import Order

RATE = 2e-3


def probe(config) -> torch.Tensor:
    """Logits for the validation set, with the config's epochs, batch size and schedule."""
    train, val = Dataset.open(config.data.train), Dataset.open(config.data.val)
    assert train.classes == val.classes
    config, world, stopwatch = resolve(config, len(train)), World(), Stopwatch("probe")
    features, val_features = (
        torch.tensor(ExposureStage(dataset, config, world, stopwatch, ExitStack()).embeddings.stored).float()
        for dataset in (train, val)
    )
    mean = features.mean(0)
    features, val_features = ((some - mean) / (features - mean).std() for some in (features, val_features))

    weights = torch.zeros(features.shape[1], len(train.classes), requires_grad=True)
    bias = torch.tensor((train.labels.positive_counts() + 1) / (len(train) + 2)).float().logit()
    groups = [{"params": [weights], "multiplier": 1}, {"params": [bias.requires_grad_()], "multiplier": 10}]
    adam = torch.optim.AdamW(groups, fused=True)
    order = Order(len(train), config.train.batch_size, config.train.seed)
    steps = order.steps_per_epoch * config.train.epochs
    rounds = order.rounds(range(steps), range(order.batch_size))
    batches = [ids[real] for part in rounds for ids, real in zip(part.ids, part.real, strict=True)]
    schedule = config.train.model_copy(update={"learning_rate": RATE})
    with open_stage(train, config, world, stopwatch) as stage:
        exposure = stage.for_loss()
        if exposure.prevalences is not None:
            bias.data = torch.tensor(exposure.prevalences).float().logit()
        exposure.prefetch(np.arange(len(train)))
        for step, ids in enumerate(batches):
            evidence = exposure.evidence(ids)
            context = losses.Context(config.loss, evidence, step // order.steps_per_epoch)
            labels = torch.from_numpy(train.labels.dense(ids))
            losses.entry_losses(features[ids] @ weights + bias, labels, context).sum(1).mean().backward()
            optimiser.set_rate(adam, optimiser.rate_at(step, steps, schedule))
            adam.step()
            adam.zero_grad()

    return (val_features @ weights + bias).detach()
