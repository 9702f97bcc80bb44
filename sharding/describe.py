"""What `inspect` says about a data set."""

from typing import Any

import numpy as np

from sharding.dataset import Dataset
from sharding.duplicates import Duplicates
from sharding.parallel import ordered_map
from sharding.progress import progress
from sharding.summary import Summary

_RAREST = 10
_VERIFY_CHUNK = 256


def describe(dataset: Dataset) -> dict[str, Any]:
    labels = dataset.labels
    positives, negatives = labels.positive_counts(), labels.negative_counts()
    stored = np.diff(labels.positives.offsets) + np.diff(labels.negatives.offsets)
    # A version 1 set has all its images read for this, which is no small thing to ask of a remote store.
    at_hand = "digests" in dataset.manifest.images.tables or dataset.is_local
    duplicates = Duplicates.find(dataset.digests, labels) if at_hand else None
    return {
        "location": dataset.location,
        "images": len(dataset),
        "classes": labels.num_classes,
        "positives": int(positives.sum()),
        "negatives": int(negatives.sum()),
        "unknown": len(dataset) * labels.num_classes - sum(labels.totals()),
        "exhaustive": labels.exhaustive,
        "density": sum(labels.totals()) / (len(dataset) * labels.num_classes),
        "unlabelled_images": 0 if labels.exhaustive else int((stored == 0).sum()),
        "images_without_positives": int((np.diff(labels.positives.offsets) == 0).sum()),
        **{key: dataset.manifest.counts.get(key) for key in Summary().counts()},
        "duplicates": duplicates and duplicates.copies,
        "contradicting_duplicates": duplicates and int(duplicates.contradicted.sum()),
        "white_level": dataset.manifest.images.white_level,
        "classes_without_positives": int((positives == 0).sum()),
        "shards": len(dataset.manifest.images.shards),
        "bytes": sum(shard.bytes for shard in dataset.manifest.images.shards),
        "images_fingerprint": dataset.images_fingerprint,
        "labels_fingerprint": dataset.labels_fingerprint,
        "rarest": [
            {
                "id": dataset.classes[at].id,
                "name": dataset.classes[at].name,
                "positives": int(positives[at]),
                "negatives": int(negatives[at]),
            }
            for at in np.argsort(positives, kind="stable")[:_RAREST]
        ],
    }


def as_text(facts: dict[str, Any]) -> str:
    images = facts["images"]
    lines = [
        facts["location"],
        f"  images     {images:,} ({facts['unlabelled_images']:,} with no label, "
        f"{facts['images_without_positives']:,} with no positive)",
        f"  classes    {facts['classes']:,} ({facts['classes_without_positives']:,} with no positive)",
        f"  positives  {facts['positives']:,} ({facts['positives'] / images:.2f} an image)",
        f"  negatives  {facts['negatives']:,} ({facts['negatives'] / images:.2f} an image)",
        f"  unknown    {facts['unknown']:,}",
        f"  known      {100 * facts['density']:.3g}% of all labels{' (exhaustive)' * facts['exhaustive']}",
        f"  shards     {facts['shards']:,} ({facts['bytes'] / 1e6:,.1f} MB)",
    ]
    if facts["duplicates"]:
        lines.append(
            f"  duplicates {facts['duplicates']:,} "
            f"(pictures whose copies contradict each other: {facts['contradicting_duplicates']:,})"
        )
    if made := [f"{key.replace('_', ' ')} {facts[key]:,}" for key in Summary().counts() if facts[key]]:
        lines.append(f"  when made  {', '.join(made)}")
    lines += ["", "  positives  negatives  rarest classes"]
    for entry in facts["rarest"]:
        name = entry["name"] if entry["name"] == entry["id"] else f"{entry['name']} ({entry['id']})"
        lines.append(f"  {entry['positives']:>9,}  {entry['negatives']:>9,}  {name}")
    return "\n".join(lines)


def verify(dataset: Dataset) -> None:
    """Read every table and image against its checksum."""
    dataset.check_shards()

    def read(first: int) -> int:
        return len(dataset.read(np.arange(first, min(first + _VERIFY_CHUNK, len(dataset)))))

    with progress("Verifying", len(dataset)) as advance:
        for count in ordered_map(read, range(0, len(dataset), _VERIFY_CHUNK)):
            advance(count)
