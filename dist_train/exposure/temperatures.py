"""Soft exposure's signed temperature for each image and class (Kundu & Tighe, 2020).

The paper's distances d are clamped to [0, 1] and enter as 1 - d. That is called closeness here:
the nearest evidence is the closest, and no evidence is a closeness of 0.
"""

import numpy as np
import torch

from dist_train.exposure.neighbours.index import MISSING, Neighbours
from dist_train.exposure.prototypes import best_related, gather
from dist_train.runtime import hardware
from sharding.labels import LabelTable, Rows


def closeness(cosines: torch.Tensor, metric: str) -> torch.Tensor:
    distances = 1 - cosines if metric == "cosine" else (2 - 2 * cosines).clamp(min=0).sqrt()
    return 1 - distances.clamp(0, 1)


class Temperatures:
    """From related classes if there are `prototypes`, and from similar images if there are neighbours."""

    def __init__(
        self,
        labels: LabelTable,
        prototypes: torch.Tensor | None,
        metric: str,
        beta: float,
        gamma: float,
        device: torch.device,
    ) -> None:
        self.labels, self.metric, self.beta, self.gamma, self.device = labels, metric, beta, gamma, device
        self.related = None if prototypes is None else closeness(prototypes @ prototypes.T, metric)

    def __call__(self, ids: np.ndarray, neighbours: Neighbours | None) -> torch.Tensor:
        """[B, C] temperatures: positive where the closest evidence says present."""
        present = self._closest(self.labels.positives, ids, neighbours)
        absent = self._closest(self.labels.negatives, ids, neighbours)
        size = torch.exp(self.beta * torch.maximum(present, absent))
        return torch.where(present > absent, size, -size) + self.gamma

    def _closest(self, rows: Rows, ids: np.ndarray, neighbours: Neighbours | None) -> torch.Tensor:
        """[B, C] closeness of the nearest related class or similar image that has the class in `rows`."""
        if self.related is None:
            closest = torch.zeros(len(ids), self.labels.num_classes, device=self.device)
        else:
            closest = best_related(self.related, rows, ids)
        if neighbours is not None:
            found = neighbours.ids != MISSING
            image = hardware.to_device(found.nonzero()[0], self.device)
            near = closeness(hardware.to_device(neighbours.similarities[found], self.device), self.metric)
            neighbour, label = gather(rows, neighbours.ids[found], self.device)
            entries = image[neighbour] * self.labels.num_classes + label
            closest.view(-1).scatter_reduce_(0, entries, near[neighbour], "amax")
        return closest
