"""Batches of decoded images: shuffled and augmented for training, or as they lie for inference."""

import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from sharding.dataset import Dataset
from sharding.device_decoding import decode_batch
from sharding.errors import UserError
from sharding.images import WHOLE, View, decode
from sharding.order import Draw, Order, share, uniform

T = TypeVar("T")
U = TypeVar("U")
MAX_ASPECT = 4 / 3
PREFETCH = 4
"""Pieces that each worker keeps ready, in shared memory."""
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@dataclass(frozen=True)
class Batch:
    ids: np.ndarray
    """[B] sample ids."""
    real: np.ndarray
    """[B]. False for the repeats that fill up an epoch's last batch."""
    images: torch.Tensor
    """[B, 3, size, size] uint8, channels-last, on the loader's device."""


@dataclass(frozen=True)
class Augmentation:
    min_area: float
    flip: bool

    def draw(self, seed: int, epoch: int, ids: np.ndarray) -> list[View]:
        """Each sample's crop, as fractions of the image, and whether it is mirrored."""
        area, aspect, left, top, flip = uniform(seed, Draw.AUGMENTATION, epoch, ids, np.arange(5)[:, None])
        area = self.min_area + area * (1 - self.min_area)
        aspect = np.clip(np.exp((2 * aspect - 1) * math.log(MAX_ASPECT)), area, 1 / area)
        width, height = np.sqrt(area * aspect).clip(max=1), np.sqrt(area / aspect).clip(max=1)
        left, top = left * (1 - width), top * (1 - height)
        crops = np.stack([left, top, left + width, top + height], 1).clip(0, 1).tolist()
        return list(zip(map(tuple, crops), ((flip < 0.5) & self.flip).tolist(), strict=True))


@dataclass(frozen=True)
class Loader:
    """Reads and decodes in `workers` processes, or with none in this process's compute threads."""

    dataset: Dataset
    size: int
    device: torch.device
    workers: int = 0
    decode_on_device: bool = False
    """Only without workers."""

    def train(
        self, order: Order, steps: range, lanes: range, augmentation: Augmentation
    ) -> Generator[Batch, None, None]:
        """What `lanes` hold during `steps`. Each worker decodes its share of the lanes of every batch."""
        workers = min(self.workers, len(lanes))
        pieces = self._load(partial(self._lanes, order, steps, lanes, augmentation), workers)
        for parts in zip(*[pieces] * max(workers, 1), strict=True):
            yield Batch(
                np.concatenate([part.ids for part in parts]),
                np.concatenate([part.real for part in parts]),
                torch.cat([part.images for part in parts]) if workers > 1 else parts[0].images,
            )

    def scan(self, batches: Sequence[range]) -> Iterator[Batch]:
        """Whole images, without augmentation, in the given batches."""
        return self._load(partial(self._ranges, batches), min(self.workers, len(batches)))

    def _lanes(
        self, order: Order, steps: range, lanes: range, augmentation: Augmentation, part: int, parts: int
    ) -> Iterator["_Piece"]:
        rounds = order.rounds(steps, share(lanes, part, parts))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for round_, encoded in _read_ahead(lambda round_: self._read(round_.ids), rounds):
                for ids, real in zip(round_.ids, round_.real, strict=True):
                    views = augmentation.draw(order.seed, round_.epoch, ids)
                    yield ids, real, self._decode(threads, ids, encoded, views)

    def _ranges(self, batches: Sequence[range], part: int, parts: int) -> Iterator["_Piece"]:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for ids, encoded in _read_ahead(self._read, map(np.array, batches[part::parts])):
                views = [(WHOLE, False)] * len(ids)
                yield ids, np.ones(len(ids), bool), self._decode(threads, ids, encoded, views)

    def _read(self, ids: np.ndarray) -> dict[int, bytes]:
        ids = np.unique(ids)
        return dict(zip(ids.tolist(), self.dataset.read(ids), strict=True))

    def _decode(
        self,
        threads: ThreadPoolExecutor,
        ids: np.ndarray,
        encoded: dict[int, bytes],
        views: Sequence[View],
    ) -> torch.Tensor:
        def on_host(slot: int) -> np.ndarray:
            try:
                return decode(encoded[ids[slot]], self.size, *views[slot])
            except UserError as error:
                name = self.dataset.names(ids[slot : slot + 1])[0]
                raise UserError(f"{name} in {self.dataset.location}: {error}") from None

        if self.decode_on_device:
            return decode_batch([encoded[sample] for sample in ids], self.size, views, self.device, on_host)
        images = np.empty((len(ids), self.size, self.size, 3), np.uint8)

        def fill(slots: range) -> None:
            for slot in slots:
                images[slot] = on_host(slot)

        count = torch.get_num_threads()
        list(threads.map(fill, [share(range(len(ids)), part, count) for part in range(count)]))
        return torch.from_numpy(images)

    def _load(self, produce: Callable[[int, int], Iterator["_Piece"]], workers: int) -> Iterator[Batch]:
        loader = DataLoader(
            _Pieces(produce),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=PREFETCH if workers else None,
            pin_memory=self.device.type == "cuda" and not self.decode_on_device,
            worker_init_fn=_follow_the_rank,
            generator=torch.Generator(),
        )
        with _signals_blocked():
            pieces = _received(iter(loader)) if workers else iter(loader)
        for piece in _on_gpu(pieces, self.device) if self.device.type == "cuda" else pieces:
            if isinstance(piece, UserError):
                raise piece
            ids, real, images = piece
            yield Batch(ids, real, images.permute(0, 3, 1, 2))


_Piece = tuple[np.ndarray, np.ndarray, torch.Tensor]


class _Pieces(IterableDataset):
    def __init__(self, produce: Callable[[int, int], Iterator[_Piece]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[_Piece | UserError]:
        worker = get_worker_info()
        try:
            yield from self.produce(worker.id, worker.num_workers) if worker else self.produce(0, 1)
        except UserError as error:
            yield error  # Raised here, it would reach the rank with a traceback in its message.


def _received(pieces: Iterator[T]) -> Iterator[T]:
    """A worker that dies while it hands a piece over shows as a broken socket, not in torch's usual words."""
    try:
        yield from pieces
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from None


def _on_gpu(pieces: Iterator[_Piece | UserError], device: torch.device) -> Iterator[_Piece | UserError]:
    """Each piece is decoded or copied ahead, on a CUDA stream of its own, beside the model's work."""
    side = torch.cuda.Stream(device)

    def fetch(_number: int) -> _Piece | UserError | None:
        with torch.cuda.stream(side):
            piece = next(pieces, None)
            if piece is None or isinstance(piece, UserError):
                return piece
            ids, real, images = piece
            images = images.to(device, non_blocking=True)
        side.synchronize()  # Only this thread waits, and not for the model.
        return ids, real, images

    for _, piece in _read_ahead(fetch, itertools.count()):
        if piece is None:
            return
        if not isinstance(piece, UserError):
            piece[2].record_stream(torch.cuda.current_stream(device))
        yield piece


def _unchanged(piece: T) -> T:
    return piece


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Workers inherit the block, so a signal to the whole job leaves the rank its batches until it saves."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_the_rank(_worker: int) -> None:
    """End on the rank's own SIGTERM or its death: an orphan would hold its sockets and locks open."""
    rank = multiprocessing.parent_process()
    assert rank
    if not hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # Unless forked, a worker may not have inherited it.

    def watch() -> None:
        while rank.is_alive():
            received = signal.sigtimedwait([signal.SIGTERM], 0.1)
            if received and received.si_pid == rank.pid:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _read_ahead(read: Callable[[T], U], items: Iterable[T]) -> Iterator[tuple[T, U]]:
    """Each item with what `read` gives for it, while the next is being read."""
    with ThreadPoolExecutor(1) as thread:
        current = None
        for item in items:
            following = item, thread.submit(read, item)
            if current:
                yield current[0], current[1].result()
            current = following
        if current:
            yield current[0], current[1].result()
