import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.images import decode
from sharding.order import Order, split_range
from sharding.stream import Augmentation, Loader

CPU = torch.device("cpu")
AUGMENTATION = Augmentation(0.5, True)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def stream(dataset, steps, rank=0, ranks=1, workers=0, device=CPU):
    order = Order(len(dataset), 24, seed=5, window=4)
    slots = split_range(range(24), rank, ranks)
    return list(Loader(dataset, 16, device, workers).train(order, steps, slots, AUGMENTATION))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 4), (5, 0), (12, 3)])
def test_ranks_and_workers_change_neither_samples_nor_pixels(drawn, device, ranks, workers):
    dataset = Dataset.open(drawn.full)
    alone = stream(dataset, range(3, 18))
    by_rank = [stream(dataset, range(3, 18), rank, ranks, workers, device) for rank in range(ranks)]
    for whole, *parts in zip(alone, *by_rank, strict=True):
        assert np.array_equal(whole.ids, np.concatenate([part.ids for part in parts]))
        assert np.array_equal(whole.real, np.concatenate([part.real for part in parts]))
        assert torch.equal(whole.images, torch.cat([part.images for part in parts]).cpu())
        assert parts[0].images.dtype == torch.uint8
        assert parts[0].images.is_contiguous(memory_format=torch.channels_last)


def test_each_image_is_its_samples_and_is_augmented_anew_each_epoch(drawn):
    dataset = Dataset.open(drawn.full)
    seen = {}
    for step, batch in enumerate(stream(dataset, range(18))):
        views = AUGMENTATION.draw(5, step // 9, batch.ids)
        for sample, data, view, image in zip(
            batch.ids, dataset.read(batch.ids), views, batch.images, strict=True
        ):
            assert np.array_equal(image.permute(1, 2, 0), decode(data, 16, *view))
            seen.setdefault(sample, set()).add(view)
    assert len(seen) == len(dataset)
    assert all(len(views) == 2 for views in seen.values())


@given(st.floats(0.01, 1), st.integers(0, 1000))
def test_crops_lie_inside_and_cover_enough(min_area, seed):
    for (left, top, right, bottom), flipped in Augmentation(min_area, False).draw(seed, 0, np.arange(50)):
        assert 0 <= left < right <= 1 and 0 <= top < bottom <= 1
        assert (right - left) * (bottom - top) >= min_area - 1e-9
        assert not flipped


@pytest.mark.parametrize("workers", [0, 3])
def test_a_scan_keeps_the_order_of_its_batches(drawn, workers):
    dataset = Dataset.open(drawn.val)
    batches = [range(101)[start : start + 16] for start in range(0, 101, 16)]
    scanned = list(Loader(dataset, 16, CPU, workers).scan(batches))
    assert [batch.ids.tolist() for batch in scanned] == [list(batch) for batch in batches]
    assert np.array_equal(
        scanned[-1].images[-1].permute(1, 2, 0), decode(dataset.read(np.array([100]))[0], 16)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cut_shard_is_named_without_a_traceback(drawn, tmp_path, workers):
    shard = next(shutil.copytree(drawn.full, tmp_path / "copy").rglob("*.tar"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(UserError, match=shard.name) as caught:
        stream(Dataset.open(tmp_path / "copy"), range(9), workers=workers)
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize("workers", [0, 3])
def test_batches_announce_every_id_well_before_they_show_it(drawn, workers):
    dataset, announced = Dataset.open(drawn.full), []
    loader = Loader(dataset, 16, torch.device("cpu"), workers, lookahead=48)
    shown = []
    for batch in loader.train(Order(len(dataset), 24, seed=1), range(2, 20), range(24), AUGMENTATION):
        announced += batch.upcoming.tolist()
        shown += batch.ids.tolist()
        assert len(announced) >= min(len(shown) + 48, 18 * 24)
        assert not Counter(shown) - Counter(announced)
    assert sorted(announced) == sorted(shown)


@pytest.mark.parametrize("lost", [1, 3])
def test_a_lost_batch_is_an_error_and_not_a_shift(drawn, monkeypatch, lost):
    ranges = Loader._ranges
    monkeypatch.setattr(Loader, "_ranges", lambda *given: (b for b in ranges(*given) if b.number != lost))
    batches = [range(start, start + 8) for start in range(0, 32, 8)]
    with pytest.raises(RuntimeError, match=f"lost batch {lost}"):
        list(Loader(Dataset.open(drawn.full), 16, torch.device("cpu")).scan(batches))


def test_a_full_dev_shm_is_an_error_and_drops_no_batch(drawn):
    code = """
import sys, torch
from sharding.dataset import Dataset
from sharding.stream import Loader
list(Loader(Dataset.open(sys.argv[1]), 512, torch.device("cpu"), 1).scan([range(8), range(8, 16)]))
"""
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs /dev/shm && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small /dev/shm")
    command = [*mount, sys.executable, "-c", code, drawn.full]
    assert (
        "Shared memory is full" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    )
