"""Batches of decoded images: shuffled and augmented for training, or as they lie for inference."""

import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from sharding.dataset import Dataset
from sharding.device_decoding import decode_batch
from sharding.errors import UserError
from sharding.images import WHOLE, View, decode
from sharding.order import Order, Purpose, split_range, uniform
from sharding.signals import SIGNALS, signals_blocked

T = TypeVar("T")
U = TypeVar("U")
MAX_ASPECT = 4 / 3
PREFETCH = 4
"""Pieces that each worker keeps ready, in shared memory."""


class Batch(NamedTuple):
    number: int
    """The training step, or the batch's position in a scan."""
    ids: np.ndarray
    """[B] sample ids."""
    real: np.ndarray
    """[B]. False for the repeats that fill up an epoch's last batch."""
    images: torch.Tensor
    """[B, 3, size, size] uint8, channels-last, on the loader's device."""
    upcoming: np.ndarray
    """Ids for prefetching. Each is announced here `Loader.lookahead` samples early, or in the first batch."""


@dataclass(frozen=True)
class Augmentation:
    min_area: float
    flip: bool

    def draw(self, seed: int, epoch: int, ids: np.ndarray) -> list[View]:
        """Each sample's crop, as fractions of the image, and whether it is mirrored."""
        area, aspect, left, top, flip = uniform(seed, Purpose.AUGMENTATION, epoch, ids, np.arange(5)[:, None])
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
    lookahead: int = 0
    """How many samples ahead `Batch.upcoming` looks."""

    def train(
        self, order: Order, steps: range, slots: range, augmentation: Augmentation
    ) -> Generator[Batch, None, None]:
        """What `slots` hold during `steps`. Each worker decodes its share of the slots of every batch."""
        workers = min(self.workers, len(slots))
        return self._load(partial(self._slots, order, steps, slots, augmentation), steps, workers, workers)

    def scan(self, batches: Sequence[range | np.ndarray]) -> Generator[Batch, None, None]:
        """Whole images, without augmentation, in the given batches. The workers take turns."""
        workers = min(self.workers, len(batches))
        return self._load(partial(self._ranges, batches), range(len(batches)), workers, 1)

    def _slots(
        self, order: Order, steps: range, slots: range, augmentation: Augmentation, part: int, parts: int
    ) -> Iterator[Batch]:
        rounds, later = itertools.tee(order.rounds(steps, split_range(slots, part, parts)))
        upcoming = _announce((ids for round_ in later for ids in round_.ids), self.lookahead // parts)
        numbers = iter(steps)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for round_, encoded in _read_ahead(lambda round_: self.read(round_.ids), rounds):
                for ids, real in zip(round_.ids, round_.real, strict=True):
                    views = augmentation.draw(order.seed, round_.epoch, ids)
                    images = self.decode(threads, ids, encoded, views)
                    yield Batch(next(numbers), ids, real, images, next(upcoming))

    def _ranges(self, batches: Sequence[range | np.ndarray], part: int, parts: int) -> Iterator[Batch]:
        own, numbers = batches[part::parts], itertools.count(part, parts)
        upcoming = _announce(map(np.array, own), self.lookahead // parts)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for ids, encoded in _read_ahead(self.read, map(np.array, own)):
                images = self.decode(threads, ids, encoded, [(WHOLE, False)] * len(ids))
                yield Batch(next(numbers), ids, np.ones(len(ids), bool), images, next(upcoming))

    def read(self, ids: np.ndarray) -> dict[int, bytes]:
        ids = np.unique(ids)
        return dict(zip(ids.tolist(), self.dataset.read(ids), strict=True))

    def decode(
        self,
        threads: ThreadPoolExecutor,
        ids: np.ndarray,
        encoded: dict[int, bytes],
        views: Sequence[View],
    ) -> torch.Tensor:
        def on_host(slot: int) -> np.ndarray:
            try:
                return decode(encoded[ids[slot]], self.size, *views[slot], self.dataset.decoding)
            except UserError as error:
                name = self.dataset.names(ids[slot : slot + 1])[0]
                raise UserError(f"{name} in {self.dataset.location}: {error}") from None

        if self.decode_on_device:
            files = [encoded[sample] for sample in ids]
            return decode_batch(files, self.size, views, self.device, on_host).permute(0, 3, 1, 2)
        pixels = _empty_pixels(len(ids), self.size, self.size, 3)
        images = pixels.numpy()

        def fill(slots: range) -> None:
            for slot in slots:
                images[slot] = on_host(slot)

        count = torch.get_num_threads()
        list(threads.map(fill, [split_range(range(len(ids)), part, count) for part in range(count)]))
        return pixels.permute(0, 3, 1, 2)

    def _load(
        self, produce: Callable[[int, int], Iterator[Batch]], numbers: range, workers: int, parts: int
    ) -> Generator[Batch, None, None]:
        """The batches `numbers`, each joined from so many `parts`."""
        loader = DataLoader(
            _Pieces(produce),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=PREFETCH if workers else None,
            pin_memory=self.device.type == "cuda" and not self.decode_on_device,
            worker_init_fn=_exit_with_parent,
            generator=torch.Generator(),
        )
        with signals_blocked():
            pieces = _received(iter(loader)) if workers else iter(loader)

        def fetch(number: int) -> Batch:
            return _joined([_expected(pieces, number) for _ in range(max(parts, 1))], self.device)

        yield from _on_gpu(fetch, numbers, self.device) if self.device.type == "cuda" else map(fetch, numbers)


def _announce(batches: Iterator[np.ndarray], lookahead: int) -> Iterator[np.ndarray]:
    """`Batch.upcoming` for each batch: the first `lookahead` ids and more at once, then a batch at a time."""
    first = [next(batches)]
    count = math.ceil(lookahead / len(first[0]))
    yield np.concatenate([*first, *itertools.islice(batches, count)])
    yield from batches
    yield from itertools.repeat(first[0][:0])


def _expected(pieces: Iterator[Batch | UserError], number: int) -> Batch:
    piece = next(pieces, None)
    if isinstance(piece, UserError):
        raise piece
    if piece is None or piece.number != number:
        raise RuntimeError(f"DataLoader worker lost batch {number}")
    return piece


def _joined(pieces: list[Batch], device: torch.device) -> Batch:
    numbers, ids, real, parts, upcoming = zip(*pieces, strict=True)
    moved = [part.to(device, non_blocking=True) for part in parts]
    images = torch.cat(moved) if len(moved) > 1 else moved[0]
    return Batch(numbers[0], np.concatenate(ids), np.concatenate(real), images, np.concatenate(upcoming))


class _Pieces(IterableDataset):
    """A piece is one worker's part of a batch."""

    def __init__(self, produce: Callable[[int, int], Iterator[Batch]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Batch | UserError]:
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


def _on_gpu(fetch: Callable[[int], Batch], numbers: range, device: torch.device) -> Iterator[Batch]:
    """The next batch is decoded or copied on a CUDA stream of its own, beside the model's work."""
    side = torch.cuda.Stream(device)

    def fetch_aside(number: int) -> Batch:
        torch.cuda.set_device(device)  # A new thread begins on GPU 0, and would open a context there.
        with torch.cuda.stream(side):
            batch = fetch(number)
        side.record_event().synchronize()  # Only this thread waits, and not for the model.
        return batch

    for _, batch in _read_ahead(fetch_aside, numbers):
        batch.images.record_stream(torch.cuda.current_stream(device))
        yield batch


def _empty_pixels(*shape: int) -> torch.Tensor:
    """In a worker they lie in shared memory. Left to the queue's thread, a full /dev/shm would drop them."""
    pixels = torch.empty(shape, dtype=torch.uint8)
    try:
        return pixels.share_memory_() if get_worker_info() else pixels
    except RuntimeError:
        raise UserError(
            "Shared memory is full. Enlarge /dev/shm (docker run --shm-size), or lower data.workers."
        ) from None


def _unchanged(piece: T) -> T:
    return piece


def _exit_with_parent(_worker: int) -> None:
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
