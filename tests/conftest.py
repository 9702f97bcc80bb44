import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from dist_train.runtime.logs import log_to_stdout

pytest_plugins = ["tests.support.fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    from dist_train.runtime.hardware import choose_device

    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)  # Tolerances are those of float32.
    return choose_device(request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared")
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """No test sees another's embeddings, or the user's."""
    monkeypatch.setenv("SOFTEXPOSURE_CACHE", str(tmp_path / "exposure-cache"))


@pytest.fixture(autouse=True)
def logged():
    """As under the commands."""
    log_to_stdout()


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """Data sets of drawn images: `full` (203 images), `partial` (half of its positives) and `val` (101)."""
    from launcher.drawings import draw_set
    from sharding.importers.csv import shard_csv
    from sharding.masks import mask

    folder = tmp_path_factory.mktemp("drawn")
    for seed, (name, count) in enumerate([("full", 203), ("val", 101)]):
        source = folder / f"{name}-drawn"
        draw_set(source, count, seed)
        shard_csv(source / "images", source / "labels.csv", folder / name, source / "classes.txt", True)
    mask(folder / "full", folder / "partial", "paper", keep=0.5)
    return SimpleNamespace(
        full=folder / "full", partial=folder / "partial", val=folder / "val", source=folder / "full-drawn"
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a model and a backbone that take milliseconds and need no download."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    return {
        "model.name": "test_resnet",
        "model.pretrained": False,
        "data.image_size": 32,
        "exposure.backbone": "test_resnet",
        "exposure.weights": str(weights),
        "exposure.image_size": 32,
        "train.epochs": 2,
        "train.batch_size": 32,
        "engine.device": "cpu",
    }


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """Changes to `tiny` that give the default recipe, with a tiny vision-language model of random weights."""
    from tests.support import tiny_siglip

    name = tiny_siglip.write(tmp_path_factory.mktemp("siglip"))
    sizes = dict.fromkeys(["data.image_size", "exposure.image_size"], 64)
    return {
        "model.name": name,
        "model.pretrained": True,
        "exposure.backbone": name,
        "exposure.weights": None,
    } | sizes


@pytest.fixture
def job(tiny, drawn, tmp_path):
    """A tiny training job on the drawn images. Its methods take settings to change, by dotted key."""
    places = {"data.train": drawn.partial, "data.val": drawn.val, "run.dir": tmp_path / "run"}
    return Job(tiny | places)


class Job:
    def __init__(self, values):
        self.values = values
        self.folder = values["run.dir"]

    def config(self, changes=None):
        from dist_train.config.parsing import configure

        return configure(self.values | (changes or {}))

    def train(self, changes=None):
        """In this process."""
        from dist_train.training.jobs import train

        return train(self.config(changes))

    def words(self, changes=None):
        values = self.values | (changes or {})
        return [f"{key}={'' if value is None else value}" for key, value in values.items()]

    def command(self, changes=None, ranks=1, verb="train"):
        return [sys.executable, "-m", "launcher", verb, f"--ranks={ranks}", *self.words(changes)]

    def run(self, changes=None, ranks=1, verb="train"):
        """In processes of its own."""
        return subprocess.run(
            self.command(changes, ranks, verb),
            capture_output=True,
            text=True,
            timeout=600,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )

    def metrics(self, folder=None):
        lines = ((folder or self.folder) / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def weights(self, folder=None):
        from safetensors.torch import load_file

        return load_file((folder or self.folder) / "model.safetensors")
