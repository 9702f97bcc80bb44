"""Proof that an exported folder, read by stock timm and ONNX Runtime, gives the scores of `predict`."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from dist_train.inference.trained import TrainedModel
from sharding.errors import UserError
from sharding.pixels import load_image

TOLERANCE = 0.01
_LOGIT_TOLERANCE = 0.02  # on equal pixels. Scores near 0, as most are, would hide a wrong model.
_SHAPES = ((254, 384), (640, 480))


def check_export(trained: TrainedModel, folder: Path) -> dict[str, float]:
    """The largest difference in a score, for each runtime that is installed."""
    try:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except Exception as error:  # timm and torch each raise their own kinds.
        raise _refusal(trained, f"timm cannot load it ({' '.join(str(error).split())[:200]})") from None
    config = timm.data.resolve_model_data_config(model)
    with tempfile.TemporaryDirectory(prefix="softexposure-") as scratch:
        files = _photos(Path(scratch))
        pixels = trained.stack([trained.read(file) for file in files])
        theirs = torch.stack(
            [timm.data.create_transform(**config)(load_image(file, folder)) for file in files]
        )
    expected = trained.logits(pixels)
    mean, std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    images = torch.cat([theirs, (pixels[:1] / 255 - mean) / std])
    runtimes: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"timm": torch.no_grad()(model)}
    if (folder / "model.onnx").exists() and importlib.util.find_spec("onnxruntime"):
        runtimes["ONNX Runtime"] = lambda images: _run_onnx(folder / "model.onnx", images)
    differences = {}
    for name, run in runtimes.items():
        logits = run(images)
        differences[name] = float((logits[:-1].sigmoid() - expected.sigmoid()).abs().max())
        if not torch.allclose(logits[-1], expected[0], rtol=1e-3, atol=_LOGIT_TOLERANCE):
            raise _refusal(trained, f"under {name} it is another model, whose logits differ on equal pixels")
        if not differences[name] <= TOLERANCE:
            raise _refusal(
                trained, f"under {name} its scores differ from predict's by {differences[name]:.3f}"
            )
    return differences


def _run_onnx(path: Path, images: torch.Tensor) -> torch.Tensor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])


def _photos(folder: Path) -> list[Path]:
    """JPEGs with detail at every scale, as photos have."""
    rng = np.random.default_rng(0)
    files: list[Path] = []
    for shape in _SHAPES:
        layers = [
            Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).resize(shape)
            for side in (3, 3, 12, 48, 192)
        ]
        files.append(folder / f"{len(files)}.jpg")
        Image.fromarray(np.mean(np.array(layers), 0).astype(np.uint8)).save(files[-1], quality=90)
    return files


def _refusal(trained: TrainedModel, reason: str) -> UserError:
    return UserError(
        f"The export of {trained.run.folder} failed its check, and was not written: {reason}. "
        "Use `predict` or the Python API for this model."
    )
