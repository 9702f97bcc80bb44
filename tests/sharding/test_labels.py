from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sharding import masks, pairs
from sharding.classes import Class, match
from sharding.errors import UserError
from sharding.labels import LabelTable
from sharding.masks import mask_labels
from sharding.spreadsheet import escape, unescape

tables = arrays(np.int8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(-1, 1))


def dense(table):
    return table.dense(np.arange(len(table)))


def build(values, exhaustive):
    return LabelTable.from_dense(values, exhaustive), np.where(values > 0, 1, -1) if exhaustive else values


@given(tables, st.booleans(), st.data())
def test_the_table_agrees_with_a_dense_array(values, exhaustive, data):
    table, values = build(values, exhaustive)
    ids = np.array(data.draw(st.lists(st.integers(0, len(values) - 1))), np.int64)
    np.testing.assert_array_equal(table.dense(ids), values[ids])
    np.testing.assert_array_equal(dense(table.take(ids)), values[ids])
    np.testing.assert_array_equal(dense(table.transpose()), values.T)
    np.testing.assert_array_equal(table.positive_counts(), (values > 0).sum(0))
    np.testing.assert_array_equal(table.negative_counts(), (values < 0).sum(0))
    assert table.totals() == ((values > 0).sum(), (values < 0).sum())


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 1), st.integers(0, 3)), max_size=60
    )
)
def test_the_most_trusted_statement_decides_and_a_tie_is_unknown(statements):
    said = defaultdict(set)
    for row, cls, present, rank in statements:
        said[row, cls].add((rank, present))
    expected = np.zeros((4, 3))
    for pair, verdicts in said.items():
        expected[pair] = sum(2 * present - 1 for rank, present in verdicts if rank == min(verdicts)[0])
    with patch.object(pairs, "_BLOCK", 3):
        settled = pairs.settle([pairs.pack(*np.array(statements, np.int64).reshape(-1, 4).T)], 4, 3)
    np.testing.assert_array_equal(dense(settled.labels), expected)
    assert settled.conflicts == sum(len({present for _, present in v}) == 2 for v in said.values())


@given(tables, st.booleans(), st.sampled_from([0.2, 0.8, 1.0]), st.integers(1, 5), st.integers(0, 99))
def test_masks_hide_labels_and_invent_none(values, exhaustive, keep, count, seed):
    table, values = build(values, exhaustive)
    amounts = {
        "paper": (keep, None),
        "random": (keep, None),
        "per-class": (None, count),
        "single-positive": (None, None),
    }
    with patch.object(masks, "_BLOCK_ENTRIES", 4):
        masked = {name: mask_labels(table, name, *amount, seed) for name, amount in amounts.items()}
    for result in masked.values():
        kept = dense(result)
        assert not result.exhaustive and ((kept == 0) | (kept == values)).all()
        canonical = LabelTable.from_dense(kept)
        np.testing.assert_array_equal(result.positives.classes, canonical.positives.classes)
        np.testing.assert_array_equal(result.negatives.classes, canonical.negatives.classes)

    paper, absent = dense(masked["paper"]), (values < 0).sum(1)
    positives, negatives = (paper > 0).sum(1), (paper < 0).sum(1)
    assert (np.minimum(positives, absent) <= negatives).all() and (negatives <= 1.5 * positives + 0.5).all()
    for sign in 1, -1:
        kept = (dense(masked["per-class"]) == sign).sum(0)
        np.testing.assert_array_equal(kept, np.minimum((values == sign).sum(0), count))
    np.testing.assert_array_equal(np.abs(dense(masked["single-positive"])).sum(1), (values > 0).any(1))
    assert keep < 1 or (dense(masked["random"]) == values).all()


@pytest.mark.parametrize("keep", [0.1, 0.5, 0.9])
def test_every_entry_has_the_same_chance(keep):
    table = LabelTable.from_dense(np.tile([1, -1, -1, 1, -1, -1, -1, 1], (20_000, 1)), exhaustive=True)
    np.testing.assert_allclose((dense(mask_labels(table, "random", keep)) != 0).mean(0), keep, atol=0.015)
    paper = dense(mask_labels(table, "paper", keep))
    np.testing.assert_allclose((paper > 0).mean(0)[[0, 3, 7]], keep, atol=0.015)
    assert np.ptp((paper < 0).mean(0)[[1, 2, 4, 5, 6]]) < 0.02


def test_a_mask_follows_its_seed_and_never_builds_samples_by_classes():
    rows = np.arange(100_000)
    table = pairs.settle([pairs.pack(rows, rows * 7, True)], len(rows), 10_000_000, exhaustive=True).labels
    first, again, other = (
        mask_labels(table, "paper", 0.5, seed=seed).negatives.classes for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    with pytest.raises(UserError, match="past the limit"):
        mask_labels(table, "random", 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("paper",), "needs --keep"),
        (("paper", 10), "such as 0.1"),
        (("per-class", None, 0), "1 or more"),
        (("single-positive", 0.5), "does not take --keep"),
        (("half",), "Use one of paper"),
    ],
)
def test_a_mask_checks_its_settings(arguments, message):
    with pytest.raises(UserError, match=message):
        mask_labels(LabelTable.from_dense(np.ones((2, 2))), *arguments)


def test_classes_match_by_id_and_not_by_name_or_position():
    train = [Class("/m/1", "Bat"), Class("/m/2", "Bat"), Class("/m/3", "Cat")]
    assert match([train[1], Class("/m/9", "Cat"), train[0], Class("/m/3", "/m/3")], train).tolist() == [
        1,
        -1,
        0,
        2,
    ]


def test_lists_that_number_other_things_alike_do_not_match():
    with pytest.raises(UserError, match="1 is 'acorn' in one and 'aerosol_can' in the other"):
        match([Class("1", "acorn")], [Class("1", "aerosol_can")])


@given(st.text("'=+-@\ta1 ", max_size=5))
def test_escaped_text_is_no_formula_and_comes_back(text):
    assert not escape(text).startswith(tuple("=+-@\t"))
    assert unescape(escape(text)) == text
