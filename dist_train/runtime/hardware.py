"""What this machine can do fast, and the settings that let it."""

import ctypes
import os
import platform
import re
from pathlib import Path

import numpy as np
import torch

from sharding.errors import UserError
from sharding.machine import cores

DEVICE_FILES = Path("/dev")


def choose_device(wanted: str = "auto", local_rank: int = 0) -> torch.device:
    """`auto` takes the CPU only where this process has been given no GPU, and not where one fails."""
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if _has_gpu():
            build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
            raise UserError(
                f"This host has a GPU that torch {torch.__version__}, built {build}, cannot use. Update the "
                "driver or install a torch that it supports (see nvidia-smi), or set engine.device=cpu."
            )
        if wanted == "auto":
            return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {local_rank} needs a GPU, and this host shows {torch.cuda.device_count()}. "
            "Start one rank a GPU, or set engine.device=cpu."
        )
    _check_kernels(local_rank)
    return torch.device("cuda", local_rank)


def _has_gpu() -> bool:
    """torch counts GPUs even under a driver that is too old, but not in a build without CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return False
    files = DEVICE_FILES.glob("nvidia[0-9]*")
    return torch.cuda.device_count() > 0 or any(os.access(file, os.R_OK | os.W_OK) for file in files)


def _check_kernels(gpu: int) -> None:
    """Binary kernels run on later GPUs of their own generation, and PTX on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:
        return
    own = torch.cuda.get_device_capability(gpu)
    if not any((int(a), int(b)) <= own and (kind == "compute" or int(a) == own[0]) for kind, a, b in built):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)} (compute "
            f"capability {own[0]}.{own[1]}). Install a build of torch that has, or use another GPU."
        )


def choose_precision(device: torch.device, wanted: str = "auto") -> torch.dtype:
    """int8 is for a frozen ViT's matrix products, and stands for `fastest_float` in all else."""
    x86 = device.type == "cpu" and _instructions().startswith("AVX")
    if wanted == "int8" and not x86:
        raise UserError("engine.precision=int8 is for x86 CPUs with AVX2. Leave it out here.")
    if wanted != "auto":
        return getattr(torch, wanted)
    # With AMX, bfloat16 products take less time than rounding their inputs to int8 would.
    return torch.int8 if x86 and not _has("amx_bf16") else fastest_float(device)


def fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 only where it is native, since emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if _has("avx512_bf16") else torch.float32


def _has(extension: str) -> bool:
    return _instructions() == "AVX512" and torch.cpu.get_capabilities().get(extension, False)


def _instructions() -> str:
    """The best that torch may use, which ATEN_CPU_CAPABILITY can lower."""
    return torch.backends.cpu.get_cpu_capability()


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    if precision.itemsize != 2:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, precision)


def tune(device: torch.device, local_ranks: int = 1) -> None:
    """Set this process up for speed on `device`."""
    # torchrun leaves each of several ranks one thread, and torch alone takes all, whatever the job's share.
    own = max(cores() // local_ranks, 1)
    torch.set_num_threads(own if local_ranks > 1 else min(own, torch.get_num_threads()))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        return
    if platform.libc_ver()[0] == "glibc":
        # Otherwise every activation is mapped, faulted in and unmapped again in every step.
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy from pinned memory, so that the host need not wait for the work queued on a GPU."""
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`input @ weight.T + bias`, without gradients. torch would take MKL, which shuns AVX-512 on AMD."""
    if input.is_cpu and input.dtype == torch.float32 and _instructions() == "AVX512" and input.numel():
        return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)
