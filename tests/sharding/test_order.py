import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharding.order import Order, split_range, uniform

orders = st.builds(
    Order, st.integers(1, 700), st.integers(1, 70), st.integers(0, 2**63 - 1), st.integers(1, 32)
)


def table(order, steps, slots=None):
    rounds = list(order.rounds(steps, range(order.batch_size) if slots is None else slots))
    return np.concatenate([part.ids for part in rounds]), np.concatenate([part.real for part in rounds])


def epoch_of(order, epoch):
    return range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)


@given(orders, st.integers(0, 5))
def test_an_epoch_shows_each_sample_once(order, epoch):
    ids, real = table(order, epoch_of(order, epoch))
    assert sorted(ids[real]) == list(range(order.samples))
    assert real.sum(1).tolist() == [order.real_samples(step) for step in epoch_of(order, epoch)]
    assert real[:-1].all()


@given(orders, st.data())
def test_any_number_of_ranks_sees_the_same_batches_for_the_same_number_of_steps(order, data):
    ranks = data.draw(st.integers(1, order.batch_size))
    steps = range(2 * order.steps_per_epoch)
    parts = [
        table(order, steps, split_range(range(order.batch_size), rank, ranks))[0] for rank in range(ranks)
    ]
    assert {len(part) for part in parts} == {len(steps)}
    assert np.array_equal(np.concatenate(parts, 1), table(order, steps)[0])


@given(orders, st.data())
def test_resuming_needs_only_the_step(order, data):
    end = 3 * order.steps_per_epoch
    step = data.draw(st.integers(0, end - 1))
    assert np.array_equal(table(order, range(step, end))[0], table(order, range(end))[0][step:])


def test_a_ranks_share_changes_with_epoch_and_seed():
    def own(seed, epoch):
        order = Order(20_000, 64, seed)
        return set(table(order, epoch_of(order, epoch), range(32))[0].ravel())

    for other in (own(0, 1), own(1, 0)):
        assert len(own(0, 0) & other) / len(other) == pytest.approx(0.5, abs=0.1)


def test_class_sorted_samples_mix_as_in_a_full_shuffle():
    order = Order(50_000, 128, 0)
    ids, _ = table(order, range(order.steps_per_epoch - 1))
    shuffled = np.random.default_rng(0).permutation(50_000)[: ids.size].reshape(ids.shape)
    ours, ideal = (np.mean([len(set(batch // 500)) for batch in batches]) for batches in (ids, shuffled))
    assert ours >= 0.97 * ideal


def test_a_lane_reads_runs_of_adjacent_samples():
    order = Order(10_000, 16, 3, window=20)
    first = next(order.rounds(range(100), range(16)))
    breaks = (np.diff(np.sort(first.ids, 0), axis=0) != 1).sum()
    assert first.ids.shape == (20, 16)
    assert breaks <= 1  # One window may wrap around the end.


def test_nine_million_samples_on_512_ranks():
    order = Order(9_000_000, 4096, 0)
    ids, real = table(order, epoch_of(order, 1))
    assert (np.bincount(ids[real], minlength=order.samples) == 1).all()
    assert np.ptp(real.reshape(len(real), 512, 8).sum((0, 2))) <= 1
    for rank in (0, 255, 511):
        slots = split_range(range(4096), rank, 512)
        assert np.array_equal(table(order, epoch_of(order, 1), slots)[0], ids[:, slots])


def test_the_numbers_never_change():
    """Stored runs resume into the order that they began with. The value is SplitMix64's first for seed 0."""
    assert uniform(0)[0] == (0xE220A8397B1DCDAF >> 11) / 2**53
    assert table(Order(10, 4, 0, 2), range(3))[0].tolist() == [[1, 5, 8, 9], [2, 6, 7, 0], [5, 4, 3, 3]]
