"""Class prototypes: the mean embedding of each class's known positives."""

import numpy as np
import torch

from dist_train.exposure.embeddings import Embeddings
from dist_train.runtime import hardware
from sharding.labels import LabelTable, Rows


def gather(rows: Rows, ids: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The labels of `ids`, as positions in `ids` and classes, each [labels], on the device."""
    row, label = hardware.to_device(np.stack(rows.gather(ids)), device)
    return row, label


def class_sums(embeddings: Embeddings, labels: LabelTable) -> torch.Tensor:
    """[C, D] sums of the vectors of each class's positive images."""
    sums = torch.zeros(labels.num_classes, embeddings.width, dtype=torch.float64, device=embeddings.device)
    for ids, vectors in embeddings.blocks():
        row, label = gather(labels.positives, ids, embeddings.device)
        for some_rows, some_labels in zip(row.split(len(ids)), label.split(len(ids)), strict=True):
            sums.index_add_(0, some_labels, vectors[some_rows].double())
    return sums


def prototypes_from(sums: torch.Tensor) -> torch.Tensor:
    """[C, D] unit vectors, and zeros for a class without positives."""
    return torch.nn.functional.normalize(sums, dim=1).float()


def best_related(table: torch.Tensor, rows: Rows, ids: np.ndarray) -> torch.Tensor:
    """[B, C] the greatest entry of the [C, C] `table` over each image's labels in `rows`, or 0 with none."""
    row, label = gather(rows, ids, table.device)
    starts = torch.searchsorted(row, torch.arange(len(ids), device=table.device))
    return torch.nn.functional.embedding_bag(label, table, starts, mode="max")
