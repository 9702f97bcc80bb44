"""From the scores of all labels to the table of labels to check."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from dist_train.evaluation.evaluator import rank_batches
from dist_train.exposure.stage import ExposureStage, can_teach
from dist_train.inference.trained import TrainedModel
from dist_train.labelling.reasons import explain
from dist_train.labelling.scoring import BatchScores, score_batches, stage_for
from dist_train.labelling.shortlist import ENTRY, Shortlist
from dist_train.runtime import hardware
from sharding.dataset import Dataset
from sharding.progress import progress

STATES = {0: "unknown", -1: "absent", 1: "present"}
LEAST_PER_CLASS = 10


@dataclass(frozen=True)
class Budget:
    missing: int = 1000
    """Unknown labels."""
    wrong: int = 100
    """Known labels that are likely to be wrong, at most: half of them absent and half present."""
    per_class: int | None = None
    """The most of one class, among each of the three kinds. By default, unknowns are spread evenly."""
    likeliest: bool = False
    """Choose the unknowns that are likeliest to be present, instead of those whose answers teach most."""


class Ranking:
    def __init__(self, dataset: Dataset, budget: Budget) -> None:
        self.dataset = dataset
        sizes = {0: budget.missing, -1: budget.wrong - budget.wrong // 2, 1: budget.wrong // 2}
        classes = len(dataset.classes)
        self.likeliest = budget.likeliest
        # A class's answers teach less with each one. Those that teach most get twice an even share.
        spread = {
            0: max(math.ceil(budget.missing / classes), LEAST_PER_CLASS) * (1 if budget.likeliest else 2)
        }
        self.lists = {
            state: Shortlist(size, classes, budget.per_class or spread.get(state))
            for state, size in sizes.items()
        }
        for state in (-1, 1):  # A label that is more likely right than wrong is not worth a look.
            self.lists[state].floors.clip(min=math.log(0.5), out=self.lists[state].floors)

    def add(self, batch: BatchScores) -> None:
        for state, shortlist in self.lists.items():
            probabilities = batch.log_probabilities(present=state <= 0, known=state != 0)
            priority = probabilities[0] if state or self.likeliest else _log_variance(probabilities[0])
            floors = hardware.to_device(shortlist.floors, priority.device)
            places = torch.nonzero((batch.labels == state) & batch.judged & (priority >= floors)).T
            row, label = places.cpu().numpy()
            values = torch.cat([priority[None], probabilities])[:, places[0], places[1]].cpu().numpy()
            shortlist.add(np.rec.fromarrays([batch.ids[row], label, *values], ENTRY))

    def best(self) -> dict[int, np.ndarray]:
        return {state: shortlist.best() for state, shortlist in self.lists.items()}

    def merge(self, best: dict[int, np.ndarray]) -> None:
        for state, entries in best.items():
            self.lists[state].add(entries)

    def table(self, stage: ExposureStage | None) -> pl.DataFrame:
        """Scores are for the opposite of `current`: for being present, unless the label says so already."""
        best = self.best()
        entries = np.concatenate(list(best.values()))
        classes = [self.dataset.classes[label] for label in entries["label"]]
        reasons = explain(entries, stage) if stage else ["The model's score alone."] * len(entries)
        texts = {
            "image": self.dataset.names(entries["image"]),
            "label": [entry.id for entry in classes],
            "name": [entry.name for entry in classes],
            "current": [STATES[state] for state, some in best.items() for _ in some],
            "reason": reasons,
        }
        scores = {name: np.exp(entries[name]) for name in ("score", "model", "evidence")}
        return (
            pl.DataFrame(texts, dict.fromkeys(texts, pl.String))
            .with_columns(value=pl.lit(None, pl.Int8), **scores)
            .select("image", "label", "value", "name", "current", pl.col(*scores).fill_nan(None), "reason")
        )


def _log_variance(log_probabilities: torch.Tensor) -> torch.Tensor:
    """Of an answer. Asking where it is highest is uncertainty sampling (Lewis & Gale, 1994)."""
    return log_probabilities + (-log_probabilities.expm1()).clamp(min=1e-30).log()


def suggest(
    trained: TrainedModel, dataset: Dataset, budget: Budget, model_only: bool = False
) -> pl.DataFrame:
    """The labels to check, with an empty `value` for `relabel`. All ranks call it."""
    world, ranking = trained.world, Ranking(dataset, budget)
    batches = rank_batches(len(dataset), world)
    use_evidence = not model_only and can_teach(dataset, trained.config.exposure)
    with stage_for(trained, dataset) if use_evidence else nullcontext() as stage:
        if stage:
            _ = stage.lookups  # The reasons need them, and all ranks must open them together.
        scored = score_batches(trained, dataset, stage, batches)

        def rank_own() -> dict[int, np.ndarray]:
            with progress("Scoring", len(batches), show=world.is_main) as advance:
                for some in scored:
                    ranking.add(some)
                    advance(1)
            return ranking.best()

        for rank, best in enumerate(world.gather(rank_own)):
            if rank != world.rank:
                ranking.merge(best)
        return ranking.table(stage)
