"""Back ends that find the vectors with the greatest inner products, to within their rounding."""

import importlib.util
from typing import Any, Protocol

import torch

from dist_train import hardware
from sharding.errors import UserError

MAX_CANDIDATES = 2048
"""The most that FAISS returns on a GPU."""
LARGE_SLICE = 20_000


class Search(Protocol):
    tolerance: float
    """How far a score may be from the float32 inner product."""

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores, best first, and their rows, each [Q, count], for [Q, D] queries. A missing row is -1."""


class FaissSearch:
    """A flat FAISS index, on the vectors' GPU where FAISS was built for GPUs."""

    tolerance = 1e-5

    def __init__(self, vectors: torch.Tensor, scratch_mb: int) -> None:
        faiss = _faiss()
        if vectors.is_cuda and faiss.get_num_gpus():
            self.resources = faiss.StandardGpuResources()
            self.resources.setTempMemory(scratch_mb << 20)
            options = faiss.GpuIndexFlatConfig()
            options.device = vectors.device.index or 0
            self.index = faiss.GpuIndexFlatIP(self.resources, vectors.shape[1], options)
        else:
            self.index = faiss.IndexFlatIP(vectors.shape[1])
        self.index.add(vectors.cpu().numpy())

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        _faiss().omp_set_num_threads(torch.get_num_threads())
        scores, rows = self.index.search(queries.cpu().numpy(), count)
        return torch.from_numpy(scores).to(queries.device), torch.from_numpy(rows).to(queries.device)


class ProductSearch:
    """Blocked matrix products, in 16 bits where the device has them.

    Selecting the best of a long row costs more than computing it. So a row is cut into groups, and
    only the groups with the greatest maxima are looked into: they must hold all of the best scores.
    """

    GROUP = 32

    def __init__(self, vectors: torch.Tensor) -> None:
        precision = torch.float16 if vectors.is_cuda else hardware.choose_precision(vectors.device)
        self.tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}[precision]
        self.rows = len(vectors)
        self.block, self.queries = (1 << 19, 1024) if vectors.is_cuda else (1 << 15, 512)
        self.vectors = torch.nn.functional.pad(vectors.to(precision), (0, 0, 0, -len(vectors) % self.GROUP))

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        found = [self._best(part, count) for part in queries.to(self.vectors.dtype).split(self.queries)]
        return torch.cat([scores for scores, _ in found]), torch.cat([rows for _, rows in found])

    def _best(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        scores, rows = [], []
        for start in range(0, self.rows, self.block):
            products = queries @ self.vectors[start : start + self.block].T
            products[:, self.rows - start :] = -torch.inf
            grouped = products.view(len(queries), self.GROUP, -1)
            groups = grouped.amax(1).topk(min(count, grouped.shape[2]), sorted=False).indices
            members = grouped.gather(2, groups[:, None].expand(-1, self.GROUP, -1)).flatten(1)
            best, places = members.topk(min(count, members.shape[1]), sorted=False)
            member, group = places // groups.shape[1], groups.gather(1, places % groups.shape[1])
            scores.append(best)
            rows.append(start + member * grouped.shape[2] + group)
        best, places = torch.cat(scores, 1).topk(count)
        return best.float(), torch.cat(rows, 1).gather(1, places)


def create(name: str, vectors: torch.Tensor, scratch_mb: int) -> Search:
    """`auto` is FAISS, unless it is missing, or a slice is large enough for 16-bit products to pay."""
    if name == "auto":
        sixteen_bits = vectors.is_cuda or hardware.choose_precision(vectors.device) == torch.bfloat16
        missing = importlib.util.find_spec("faiss") is None
        name = "torch" if missing or (sixteen_bits and len(vectors) > LARGE_SLICE) else "faiss"
    return FaissSearch(vectors, scratch_mb) if name == "faiss" else ProductSearch(vectors)


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise UserError("FAISS is not installed. Install faiss-cpu, or set exposure.search=torch.") from None
    return faiss
