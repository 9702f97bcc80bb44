"""Scoring `data.val` during a run."""

import copy
from pathlib import Path
from typing import Any

import torch

from dist_train.evaluation.evaluator import Evaluator
from dist_train.evaluation.scorecard import Scorecard
from dist_train.models.network import Network
from dist_train.runtime.files import read_tensors
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.training.context import JobContext, open_dataset


class Validation:
    """Scores weights in a copy of the model, because ZeRO partitions the original. It waits on the CPU."""

    network: Network

    def __init__(self, job: JobContext, stopwatch: Stopwatch) -> None:
        loader = job.loader(open_dataset("data.val", job.config, job.world))
        self.evaluation, self.stopwatch = Evaluator(loader, job.dataset.classes, job.world), stopwatch

    def copy(self, network: Network) -> None:
        """Call it before an engine takes `network`."""
        self.network = copy.deepcopy(network).eval()

    def __call__(self, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
        with self.stopwatch("validation"):
            self.network.body.load_state_dict(weights)
            result = self.evaluation(self.network.to(self.evaluation.world.device))
            self.network.cpu()
        return result

    def final(self, model_file: Path) -> Scorecard:
        """The last step has scored the finished model, unless an earlier start took that step."""
        if not self.evaluation.latest:
            self(read_tensors(model_file))
        assert self.evaluation.latest
        return self.evaluation.latest
