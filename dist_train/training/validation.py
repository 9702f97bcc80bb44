"""Scoring `data.val` during a run."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_train.evaluation.evaluator import Evaluator
from dist_train.evaluation.scorecard import Scorecard, overlap_note
from dist_train.models.network import Network
from dist_train.runs.folder import Run
from dist_train.runtime.files import read_tensors
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.training.context import JobContext, open_dataset
from sharding.digests import among

log = logging.getLogger(__name__)


class Validation:
    """Scores weights in a copy of the model, because ZeRO partitions the original. It waits on the CPU."""

    network: Network

    def __init__(self, job: JobContext, stopwatch: Stopwatch) -> None:
        config, run = job.config, Run(job.config.run.dir or "")
        val = open_dataset("data.val", config, job.world)
        self.positives_only = not val.labels.totals()[1]
        """Then the known positives are ranked against all other images."""
        if self.positives_only:
            val.labels = replace(val.labels, exhaustive=True)
        loader = job.loader(val.decoded_as(job.world.run_on_main(lambda: run.will_decode(job.dataset))))
        # Only the main rank reads the run folder. Those digests that matter here are few enough to send.
        seen = job.world.run_on_main(
            lambda: val.digests[among(val.digests, run.will_have_seen(config, job.dataset))]
        )
        self.evaluation = Evaluator(loader, job.dataset.classes, job.world, trained_on=seen)
        self.stopwatch = stopwatch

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
        if note := overlap_note(self.evaluation.latest.summary):
            log.info(f"data.val: {note}")
        return self.evaluation.latest
