"""AdamW (Loshchilov & Hutter, 2019), its parameter groups and its schedule."""

import math
from collections import defaultdict

import torch

from dist_train.config.schema import TrainConfig
from dist_train.models.network import Network

MOMENTS = ("exp_avg", "exp_avg_sq")


def trained(network: Network) -> dict[str, torch.nn.Parameter]:
    return {name: value for name, value in network.body.named_parameters() if value.requires_grad}


def create(network: Network, train: TrainConfig) -> torch.optim.AdamW:
    assert train.learning_rate and train.head_learning_rate
    head_multiplier = train.head_learning_rate / train.learning_rate
    heads = {parameter for head in network.heads() for parameter in head.parameters()}
    undecayed: set[str] = getattr(network.body, "no_weight_decay", set)()
    groups = defaultdict(list)
    for name, parameter in trained(network).items():
        decay = train.weight_decay if parameter.ndim > 1 and name not in undecayed else 0.0
        groups[head_multiplier if parameter in heads else 1.0, decay].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "multiplier": multiplier, "weight_decay": decay}
            for (multiplier, decay), parameters in groups.items()
        ],
        fused=True,
    )


def set_rate(optimiser: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = learning_rate * group["multiplier"]


def rate_at(step: int, steps: int, train: TrainConfig) -> float:
    """A straight rise to the peak, then half a cosine down to zero."""
    assert train.learning_rate
    progress = (step + 0.5) / steps
    if progress < train.warmup:
        return train.learning_rate * progress / train.warmup
    return train.learning_rate * (1 + math.cos(math.pi * (progress - train.warmup) / (1 - train.warmup))) / 2
