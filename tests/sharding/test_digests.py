import hashlib
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sharding.dataset import Dataset
from sharding.digests import DIGEST, among, fingerprint, first_copies

RELEASED = Path(__file__).parents[1] / "released/v1"
# Few values, some alike in their first half and some ending in zeros, which NumPy's strings drop.
DIGESTS = st.lists(st.sampled_from([bytes([a]) * 8 + bytes([b]) * 8 for a in range(3) for b in range(3)]))


def test_stored_and_computed_digests_are_the_images_hashes(forty, out, monkeypatch):
    forty(out)
    for location in out, RELEASED / "full", RELEASED / "masked":
        dataset = Dataset.open(location)
        expected = [hashlib.sha256(image).digest()[:16] for image in dataset.read(np.arange(len(dataset)))]
        assert dataset.digests.tobytes() == b"".join(expected)
        assert fingerprint(dataset.digests) == dataset.images_fingerprint
    monkeypatch.setattr(Dataset, "read", None)
    assert (len(Dataset.open(out).digests), len(Dataset.open(RELEASED / "full").digests)) == (40, 24)


@given(DIGESTS, DIGESTS)
def test_copies_are_those_that_a_list_finds(some, others):
    assert first_copies(np.array(some, DIGEST)).tolist() == [some.index(one) for one in some]
    assert among(np.array(some, DIGEST), np.array(others, DIGEST)).tolist() == [one in others for one in some]
