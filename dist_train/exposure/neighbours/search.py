"""Back ends that find the vectors with the greatest inner products, to within their rounding."""

import importlib.util
from typing import Any, Protocol

import torch
from torch.nn.functional import pad

from dist_train.exposure.neighbours.ivf import IVF
from dist_train.exposure.neighbours.quantiser import TOLERANCES, Quantiser, narrowest
from sharding.errors import UserError

MAX_CANDIDATES = 2048
"""The most that FAISS returns on a GPU."""
LARGE_SLICE = 20_000
GROUP = 32


class Search(Protocol):
    tolerance: float
    """How far a score may be from the float32 inner product."""

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores, best first, and their rows, each [Q, count], for [Q, D] queries. A missing row is -1."""


class FaissSearch:
    """A flat FAISS index, on the vectors' GPU where FAISS was built for GPUs."""

    tolerance = TOLERANCES[torch.float32]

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
        self.index.add(vectors.cpu().float().numpy())

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        _faiss().omp_set_num_threads(torch.get_num_threads())
        scores, rows = self.index.search(queries.cpu().numpy(), count)
        return torch.from_numpy(scores).to(queries.device), torch.from_numpy(rows).to(queries.device)


class ProductSearch:
    """Blocked matrix products."""

    def __init__(self, vectors: torch.Tensor, quantiser: Quantiser) -> None:
        self.quantiser, self.tolerance, self.rows = quantiser, quantiser.tolerance, len(vectors)
        self.block, self.queries = (1 << 19, 1024) if vectors.is_cuda else (1 << 17, 512)
        *whole, last = quantiser.encode(vectors).split(self.block)
        self.blocks = [*whole, pad(last, (0, 0, 0, -len(last) % GROUP))]

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        found = [self._search(part, count) for part in self.quantiser.encode(queries).split(self.queries)]
        return torch.cat([scores for scores, _ in found]), torch.cat([rows for _, rows in found])

    def _search(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        scores, rows = [], []
        for start, block in zip(range(0, self.rows, self.block), self.blocks, strict=True):
            products = self.quantiser.multiply(queries, block.T)
            products[:, self.rows - start :] = self.quantiser.lowest
            best, columns = _best(products, count)
            scores.append(best)
            rows.append(start + columns)
        best, places = torch.cat(scores, 1).topk(count)
        return best.float() * self.quantiser.unit, torch.cat(rows, 1).gather(1, places)


class IVFSearch:
    """Matrix products with each query's nearest clusters only: one a cluster, for all who probe it.

    Clusters are padded to whole tiles, and queries to a multiple of 8, because oneDNN compiles a kernel for
    every new shape.
    """

    TILE = 128
    MAX_PRODUCTS = 1 << 27

    def __init__(self, vectors: torch.Tensor, quantiser: Quantiser, ivf: IVF) -> None:
        self.ivf, self.quantiser, self.tolerance = ivf, quantiser, quantiser.tolerance
        homes = ivf.nearest(vectors, 1)[:, 0]
        self.sizes = homes.bincount(minlength=len(ivf.centroids)).tolist()
        members = [
            pad(rows, (0, -len(rows) % self.TILE), value=-1) for rows in homes.argsort().split(self.sizes)
        ]
        self.blocks = [quantiser.encode(vectors[rows]) for rows in members]
        self.tiles = torch.tensor([len(rows) // self.TILE for rows in members])
        self.rows = torch.cat(members)

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        probed = self.ivf.nearest(queries, self.ivf.probes)
        width = max(int(self.tiles[probed].sum(1).max()), -(-count // self.TILE))
        step = max(self.MAX_PRODUCTS // (width * self.TILE), 1)
        parts = zip(self.quantiser.encode(queries).split(step), probed.split(step), strict=True)
        found = [self._search(*part, width, count) for part in parts]
        return torch.cat([scores for scores, _ in found]), torch.cat([rows for _, rows in found])

    def _search(
        self, queries: torch.Tensor, probed: torch.Tensor, width: int, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query gets `width` slots, and each tile that it probes fills one with its products."""
        quantiser, tiles = self.quantiser, self.tiles[probed]
        first_slots = tiles.cumsum(1) - tiles + width * torch.arange(len(queries))[:, None]
        # One entry for each pair of a query and a cluster, by cluster; then one for each of the pair's tiles.
        clusters, pairs = probed.flatten().sort(stable=True)
        pair = torch.repeat_interleave(self.tiles[clusters])
        tile = torch.arange(len(pair)) - (self.tiles[clusters].cumsum(0) - self.tiles[clusters])[pair]
        slots = first_slots.flatten()[pairs][pair] + tile
        tile_in_slot = torch.zeros(len(queries) * width, dtype=torch.int64)
        tile_in_slot[slots] = (self.tiles.cumsum(0) - self.tiles)[clusters][pair] + tile

        products = torch.full((len(queries) * width, self.TILE), quantiser.lowest, dtype=quantiser.product)
        visits = clusters.bincount(minlength=len(self.blocks))
        askers = (pairs // probed.shape[1]).split(visits.tolist())
        targets = slots.split((visits * self.tiles).tolist())
        for block, size, asking, target in zip(self.blocks, self.sizes, askers, targets, strict=True):
            if len(target):
                scores = quantiser.multiply(
                    queries.index_select(0, pad(asking, (0, -len(asking) % 8))), block.T
                )
                scores[:, size:] = quantiser.lowest
                products.index_copy_(0, target, scores[: len(asking)].view(-1, self.TILE))

        best, columns = _best(products.view(len(queries), -1), count)
        found = tile_in_slot.view(-1, width).gather(1, columns // self.TILE) * self.TILE + columns % self.TILE
        missing = best == quantiser.lowest
        scores = (best.float() * quantiser.unit).masked_fill_(missing, -torch.inf)
        return scores, self.rows[found].masked_fill_(missing, -1)


def _best(products: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The greatest of each row, best first, and their columns.

    Selecting from a long row costs more than computing it. So a row is cut into groups, and only the
    groups with the greatest maxima are looked into: they must hold all of the best scores.
    """
    grouped = products.view(len(products), GROUP, -1)
    groups = grouped.amax(1).topk(min(count, grouped.shape[2]), sorted=False).indices
    members = grouped.gather(2, groups[:, None].expand(-1, GROUP, -1)).flatten(1)
    best, places = members.topk(min(count, members.shape[1]))
    member, group = places // groups.shape[1], groups.gather(1, places % groups.shape[1])
    return best, member * grouped.shape[2] + group


def create(name: str, vectors: torch.Tensor, scratch_mb: int, ivf: IVF | None = None) -> Search:
    """`auto` is FAISS, unless it is missing, or a slice is large enough for narrow types to pay."""
    quantiser = narrowest(vectors.device, vectors.shape[1])
    if ivf and not vectors.is_cuda:  # A GPU searches all of a slice faster than a CPU searches a part.
        return IVFSearch(vectors, quantiser, ivf)
    if name == "auto":
        narrow = quantiser.product != torch.float32
        missing = importlib.util.find_spec("faiss") is None
        name = "torch" if missing or (narrow and len(vectors) > LARGE_SLICE) else "faiss"
    return FaissSearch(vectors, scratch_mb) if name == "faiss" else ProductSearch(vectors, quantiser)


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise UserError("FAISS is not installed. Install faiss-cpu, or set exposure.search=torch.") from None
    return faiss
