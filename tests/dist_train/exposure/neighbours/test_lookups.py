import numpy as np
import pytest

from dist_train.config.schema import ExposureConfig
from dist_train.exposure.neighbours.index import IndexSlice, LocalIndex
from dist_train.exposure.neighbours.lookups import open_lookups
from dist_train.runtime.world import World
from dist_train.training.loop import Loop

CONFIG = ExposureConfig(k=5, centre=False)


@pytest.mark.parametrize("announced", ["in order", "shuffled", "others", "none"])
def test_answers_go_by_id_whatever_was_announced(make_embeddings, clustered, announced):
    embeddings, rng = make_embeddings(clustered(2500)), np.random.default_rng(0)
    ids, everything = rng.integers(2000, size=3000), np.arange(2500)
    expected = IndexSlice(embeddings.folder, range(2500), CONFIG, embeddings.device).lookup(
        everything, embeddings.stored[everything]
    )
    hints = {"in order": ids, "shuffled": rng.permutation(ids), "others": everything[1900:], "none": ids[:0]}
    with open_lookups(embeddings, CONFIG, World()) as lookups:
        lookups.prefetch(hints[announced])
        for batch in np.array_split(ids, 37):
            assert np.array_equal(lookups(batch).ids, expected.ids[batch])


def test_training_asks_for_each_image_once_and_ahead_of_its_step(job, monkeypatch):
    events, submit, accumulate = [], LocalIndex.submit, Loop._accumulate
    monkeypatch.setattr("dist_train.exposure.neighbours.lookups.GROUP", 40)
    monkeypatch.setattr(LocalIndex, "submit", lambda *given: events.append(given[1]) or submit(*given))
    monkeypatch.setattr(Loop, "_accumulate", lambda *given: events.append(None) or accumulate(*given))
    job.train({"loss.name": "se", "data.val": None, "train.epochs": 1})
    requests = [ids for ids in events if ids is not None]
    assert set(np.concatenate(requests)) == set(range(203))
    assert [len(ids) for ids in requests[:5]] == [40] * 5
    assert [ids is None for ids in events].index(True) >= 2  # One to use, and one under way.


def test_stored_answers_are_not_asked_for_again(make_embeddings, clustered, monkeypatch):
    space = make_embeddings(clustered(300))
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


def test_journals_of_a_crashed_job_are_taken_up(make_embeddings, clustered):
    space = make_embeddings(clustered(50))
    with pytest.raises(ZeroDivisionError), open_lookups(space, CONFIG, World()) as lookups:
        lookups(np.arange(50))
        lookups.table.flush()
        raise ZeroDivisionError
    with open_lookups(space, CONFIG, World()) as lookups:
        assert lookups.index is None


def test_another_k_gets_a_table_of_its_own(make_embeddings, clustered):
    space = make_embeddings(clustered(50))
    for k in (3, 7):
        with open_lookups(space, ExposureConfig(k=k, centre=False), World()) as lookups:
            lookups.fill()
            assert lookups(np.arange(50)).ids.shape == (50, k)
