"""Training and using models. The names here are the Python API; docs/python.md describes them."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_train.inference.trained import TrainedModel, load_run
    from dist_train.training.own_loop import ExposureLookup, LabelledImages, PartialLabelLoss

__all__ = ["ExposureLookup", "LabelledImages", "PartialLabelLoss", "TrainedModel", "load_run"]


def __getattr__(name: str) -> Any:
    """Import on first use, because `--help` must not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = importlib.util.find_spec("sharding")
    if found and found.origin and not Path(found.origin).with_name("manifest.py").exists():
        raise ImportError(f"{found.origin} hides softexposure's `sharding` package. Rename it.")
    module = "inference.trained" if name in ("TrainedModel", "load_run") else "training.own_loop"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
