"""What the data benchmarks share: measuring a process from start to exit, and generated photos."""

import io
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
from PIL import Image

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""Variables that hold a new process to AVX2."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_gib: float

    def __str__(self):
        return f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} CPU s, {self.peak_gib:4.2f} GiB"


def measure(*arguments) -> Cost:
    """Run Python with `arguments`. The caller must be small, since a child's peak starts at its parent's."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{arguments} failed")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def photo(width: int, height: int, seed: int) -> bytes:
    """A JPEG with detail at every scale, and so about a photo's two bits a pixel."""
    rng = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell, strength, channels in (64, 45, 3), (16, 25, 3), (4, 14, 1), (1, 3, 1):
        for channel in range(channels):
            noise = rng.normal(0, strength, (height // cell + 1, width // cell + 1)).astype(np.float32)
            layer = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))
            pixels[..., slice(channel, channel + 1) if channels > 1 else slice(None)] += layer[..., None]
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()
