"""What keeps a GPU busy. The same code runs on the CPU, where it can be checked but not timed."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dist_train.exposure.stage import Exposure
from dist_train.losses import LOSSES, Evidence
from dist_train.training import jobs
from dist_train.training.engines.ddp import DdpEngine
from dist_train.training.engines.engine import choose_compile
from dist_train.training.loop import Loop
from sharding.errors import UserError


class NoValueReachesTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:  # Its shape depends on values only under a mask.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{function} would wait for the GPU"
        return function(*args, **(kwargs or {}))


@contextmanager
def no_cuda_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_never_waits_for_the_device(job, device, loss, monkeypatch):
    guard, calls = no_cuda_synchronisation if device.type == "cuda" else NoValueReachesTheHost, []

    def guarded(function):
        def call(*arguments):
            calls.append(function)
            if calls.count(function) == 1:  # cuDNN tries out its kernels in the first step.
                return function(*arguments)
            with guard():
                return function(*arguments)

        return call

    settings = {"loss.name": loss, "engine.device": device.type, "data.val": None}
    jobs.index(job.config(settings))  # An index does wait, in its own thread and for its own stream.
    create = Exposure.__init__

    def with_guarded_evidence(self, evidence=lambda ids: Evidence(), *rest, **named):
        create(self, guarded(evidence), *rest, **named)

    monkeypatch.setattr(Exposure, "__init__", with_guarded_evidence)
    monkeypatch.setattr(Loop, "_accumulate", guarded(Loop._accumulate))
    monkeypatch.setattr(DdpEngine, "step", guarded(DdpEngine.step))
    job.train(settings)
    assert len(calls) == 3 * len(job.metrics())


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
def test_a_compiled_model_follows_the_same_curve(job, device, tmp_path):
    settings = {"engine.device": device.type, "engine.precision": "float32", "loss.name": "fe"}
    settings |= {"model.frozen": 0.8, "train.epochs": 1}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    job.train(settings | {"engine.compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    job.train(settings | {"run.dir": tmp_path / "eager"})
    compiled, eager = ([row["loss"] for row in job.metrics(run)] for run in (job.folder, tmp_path / "eager"))
    assert compiled == pytest.approx(eager, rel=1e-2)
    assert job.weights().keys() == job.weights(tmp_path / "eager").keys()


def test_only_long_gpu_runs_compile_by_default(job, device):
    engine = job.config().engine
    assert not choose_compile(device, engine, 50_000)
    assert choose_compile(device, engine, 10**7) == (device.type == "cuda")
    with pytest.raises(UserError, match=r"engine\.name=ddp"):
        job.config({"engine.compile": True, "engine.name": "deepspeed"})
