import numpy as np
import pytest

from dist_train.config import ExposureConfig
from dist_train.exposure.neighbours import open_lookups
from dist_train.world import World

CONFIG = ExposureConfig(k=5, centre=False)


def test_a_stream_answers_each_batch_in_order(make_space, clustered):
    space = make_space(clustered(2500))
    batches = np.array_split(np.random.default_rng(0).permutation(2500), 37)
    with open_lookups(space, CONFIG, World()) as lookups:
        expected = lookups(np.arange(2500))
        for ids, found in zip(batches, lookups.stream(batches), strict=True):
            assert np.array_equal(found.ids, expected.ids[ids])


def test_stored_answers_are_not_asked_for_again(make_space, clustered, monkeypatch):
    space = make_space(clustered(300))
    with open_lookups(space, CONFIG, World()) as lookups:
        first = lookups(np.arange(100))
    with open_lookups(space, CONFIG, World()) as lookups:
        asked, submit = [], lookups.index.submit
        monkeypatch.setattr(lookups.index, "submit", lambda ids, rows: asked.extend(ids) or submit(ids, rows))
        lookups.fill()
    assert asked == list(range(100, 300))
    with open_lookups(space, CONFIG, World()) as lookups:
        assert lookups.index is None
        assert np.array_equal(lookups(np.arange(100)).similarities, first.similarities)


def test_journals_of_a_crashed_job_are_taken_up(make_space, clustered):
    space = make_space(clustered(50))
    with pytest.raises(ZeroDivisionError), open_lookups(space, CONFIG, World()) as lookups:
        lookups(np.arange(50))
        lookups.table.flush()
        raise ZeroDivisionError
    with open_lookups(space, CONFIG, World()) as lookups:
        assert lookups.index is None


def test_another_k_gets_a_table_of_its_own(make_space, clustered):
    space = make_space(clustered(50))
    for k in (3, 7):
        with open_lookups(space, ExposureConfig(k=k, centre=False), World()) as lookups:
            lookups.fill()
            assert lookups(np.arange(50)).ids.shape == (50, k)
