"""What this machine can do fast, and the settings that let it."""

import ctypes
import platform

import numpy as np
import torch

from sharding.errors import UserError
from sharding.machine import cores


def choose_device(wanted: str = "auto", local_rank: int = 0) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {local_rank} needs a GPU, and this host shows {torch.cuda.device_count()}. "
            "Start one rank a GPU, or set engine.device=cpu."
        )
    return torch.device("cuda", local_rank)


def choose_precision(device: torch.device, wanted: str = "auto") -> torch.dtype:
    """Emulated bfloat16 is slower than float32, so `auto` takes it only where it is native."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == torch.bfloat16)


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
