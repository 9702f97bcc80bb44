"""Back ends that find the vectors with the greatest inner products, to within their rounding."""

import importlib.util
import logging
import timeit
from typing import Any, Protocol

import torch
from torch.nn.functional import pad

from dist_train.exposure.neighbours.ivf import IVF
from dist_train.exposure.neighbours.quantiser import TOLERANCES, Quantiser, narrowest
from sharding.errors import UserError

log = logging.getLogger(__name__)
MAX_CANDIDATES = 2048
"""The most that FAISS returns on a GPU."""
LARGE_SLICE = 20_000
GROUP = 32
ADDED_AT_ONCE = 1 << 18
CLEARLY_FASTER = 1.25


class Search(Protocol):
    tolerance: float
    """How far a score may be from the float32 inner product."""

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores, best first, and their rows, each [Q, count], for [Q, D] queries. A missing row is -1."""


class FaissSearch:
    """A FAISS index: flat, or an inverted file. On a GPU it holds float16, and needs faiss-gpu."""

    def __init__(self, vectors: torch.Tensor, scratch_mb: int, ivf: IVF | None = None) -> None:
        faiss, width = _faiss(), vectors.shape[1]
        self.tolerance, self.ivf = TOLERANCES[torch.float32], ivf
        if vectors.is_cuda and faiss.get_num_gpus():
            self.tolerance, self.resources = TOLERANCES[torch.float16], faiss.StandardGpuResources()
            self.resources.setTempMemory(scratch_mb << 20)
            options = faiss.GpuIndexFlatConfig()
            options.device, options.useFloat16 = vectors.device.index or 0, True
            self.index = faiss.GpuIndexFlatIP(self.resources, width, options)
        elif ivf:
            lists = faiss.IndexFlatIP(width)
            lists.add(ivf.centroids.numpy())
            self.index = faiss.IndexIVFFlat(lists, width, lists.ntotal, faiss.METRIC_INNER_PRODUCT)
            self.index.nprobe = ivf.probes
        else:
            self.index = faiss.IndexFlatIP(width)
        for part in vectors.split(ADDED_AT_ONCE):
            rows = part.cpu().float().numpy()
            if ivf:
                from faiss.contrib.ivf_tools import add_preassigned

                add_preassigned(self.index, rows, ivf.nearest(part, 1)[:, 0].numpy())
            else:
                self.index.add(rows)

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        _faiss().omp_set_num_threads(torch.get_num_threads())
        if self.ivf:
            probed = self.ivf.nearest(queries, self.ivf.probes).numpy()
            found = self.index.search_preassigned(queries.numpy(), count, probed, None)
        else:
            found = self.index.search(queries.cpu().numpy(), count)
        scores, rows = (torch.from_numpy(array).to(queries.device) for array in found)
        return scores.masked_fill_(rows < 0, -torch.inf), rows


class ProductSearch:
    """Blocked matrix products."""

    def __init__(self, vectors: torch.Tensor, quantiser: Quantiser) -> None:
        self.quantiser, self.tolerance, self.rows = quantiser, quantiser.tolerance, len(vectors)
        size, self.queries = (1 << 18, 1024) if vectors.is_cuda else (1 << 17, 512)
        # Padding copies, so only the last few rows get it.
        codes, even = quantiser.encode(vectors), len(vectors) // GROUP * GROUP
        self.blocks = {start: codes[start : min(start + size, even)] for start in range(0, even, size)}
        if even < len(codes):
            self.blocks[even] = pad(codes[even:], (0, 0, 0, -len(codes) % GROUP))

    def __call__(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        found = [self._search(part, count) for part in self.quantiser.encode(queries).split(self.queries)]
        return torch.cat([scores for scores, _ in found]), torch.cat([rows for _, rows in found])

    def _search(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        scores, rows = [], []
        for start, block in self.blocks.items():
            products = self.quantiser.multiply(queries, block.T)
            products[:, self.rows - start :] = self.quantiser.lowest
            best, columns = _best(products, count)
            del products  # Or the next block's would stand beside them.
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
    """`auto` is FAISS, unless it is missing for this device, or our matrix products are faster there."""
    quantiser = narrowest(vectors.device, vectors.shape[1])
    ivf = None if vectors.is_cuda else ivf  # A GPU searches all of a slice faster than a CPU searches a part.
    if name == "faiss":
        return FaissSearch(vectors, scratch_mb, ivf)
    if ivf:
        return IVFSearch(vectors, quantiser, ivf)
    if name == "torch" or not importlib.util.find_spec("faiss"):
        return ProductSearch(vectors, quantiser)
    if len(vectors) > LARGE_SLICE and quantiser.product != torch.float32:
        if not (vectors.is_cuda and _faiss().get_num_gpus()):
            return ProductSearch(vectors, quantiser)
        trial = vectors[:ADDED_AT_ONCE]
        ours, theirs = (
            _seconds(ProductSearch(trial, quantiser), trial),
            _seconds(FaissSearch(trial, scratch_mb), trial),
        )
        if theirs > CLEARLY_FASTER * ours:
            log.info(f"On this GPU, matrix products search {theirs / ours:.1f} times as fast as FAISS")
            return ProductSearch(vectors, quantiser)
    return FaissSearch(vectors, scratch_mb)


def _seconds(search: Search, vectors: torch.Tensor) -> float:
    """The least of three lookups, since the first one loads kernels."""
    queries = vectors[:1024].float()
    return min(timeit.repeat(lambda: search(queries, GROUP)[1].cpu(), number=1, repeat=3))


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise UserError("FAISS is not installed. Install faiss-cpu, or set exposure.search=torch.") from None
    return faiss
