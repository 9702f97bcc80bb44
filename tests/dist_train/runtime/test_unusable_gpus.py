"""GPUs that a job cannot use. torch's and Ray's answers about them are mocked."""

from types import SimpleNamespace

import pytest
import torch

from dist_train.config.schema import EngineConfig
from dist_train.exposure.neighbours import pool
from dist_train.runtime import hardware
from dist_train.training.engines.engine import choose_compile
from sharding.errors import UserError


def pretend(monkeypatch, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize("counted", [8, 0], ids=["old driver", "build without CUDA"])
def test_the_cpu_never_stands_in_unasked(monkeypatch, tmp_path, counted):
    pretend(monkeypatch, is_available=False, device_count=counted)
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if not counted:
        assert hardware.choose_device().type == "cpu"
        (tmp_path / "nvidia3").touch()
    with pytest.raises(UserError, match=r"cannot use.*engine\.device=cpu"):
        hardware.choose_device()
    assert hardware.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.choose_device().type == "cpu"


def test_a_gpu_without_kernels_is_refused_at_the_start(monkeypatch):
    built = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    pretend(monkeypatch, is_available=True, device_count=1, get_arch_list=built, get_device_name="V100")
    for capability in (7, 5), (8, 9), (9, 0), (10, 3), (13, 0):
        pretend(monkeypatch, get_device_capability=capability)
        assert hardware.choose_device().type == "cuda"
    pretend(monkeypatch, get_device_capability=(7, 0))
    with pytest.raises(UserError, match="no kernels for the V100"):
        hardware.choose_device()


def test_the_pool_of_a_gpu_job_takes_cpus_only_if_asked(monkeypatch):
    late = SimpleNamespace(available_resources=iter([{}, {"GPU": 2}]).__next__)
    assert pool._gpu_claim(late, None, 4, None, True) == 0.5
    monkeypatch.setattr(pool, "REPORT_SECONDS", 0)
    none = SimpleNamespace(available_resources=dict)
    assert pool._gpu_claim(none, None, 4, 0, True) == pool._gpu_claim(none, None, 4, None, False) == 0
    with pytest.raises(UserError, match="no free GPU"):
        pool._gpu_claim(none, None, 4, None, True)


def test_nothing_is_compiled_without_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert not choose_compile(torch.device("cuda"), EngineConfig(), 10**7)
    with pytest.raises(UserError, match="headers"):
        choose_compile(torch.device("cuda"), EngineConfig(compile=True), 1)
