"""The folder that a new data set goes to: claimed first, and complete only once its manifest is there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from sharding import arrays, locks
from sharding.atomic import PARTIAL
from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.labels import LabelTable
from sharding.manifest import MANIFEST, Images, Labels, Manifest
from sharding.storage import Location
from sharding.summary import Summary

# Its presence says that the folder is ours to continue in. It also holds the records of finished shards.
UNFINISHED = "softexposure-unfinished"
_LOCK = "lock"


@contextmanager
def claim(out: str | Path) -> Iterator[Location]:
    """Yield `out` if it is new, empty, or holds an interrupted run of ours."""
    folder = Location.parse(out)
    if folder.is_read_only:
        raise UserError(
            f"cannot write to {folder}: HTTP is read-only. Give a folder or an s3:// URL as --out."
        )
    _check_free(folder)
    existed = folder.is_local and Path(folder.path).exists()
    work = folder / UNFINISHED
    with _lock(work) if folder.is_local else nullcontext():
        try:
            _check_free(folder)  # another run may have finished since the first look
            with (work / "README").create() as scratch:
                scratch.write_text("This data set is incomplete. Run the same command again to finish it.\n")
            yield folder
        finally:
            with suppress(UserError, OSError):  # never hide the error that brought us here
                _tidy(folder, existed)


def publish(
    folder: Location, images: Images, labels: LabelTable, classes: list[Class], summary: Summary
) -> Summary:
    """Write the label table and then the manifest."""
    tables = {
        "positive_offsets": labels.positives.offsets,
        "positive_classes": labels.positives.classes,
        "negative_offsets": labels.negatives.offsets,
        "negative_classes": labels.negatives.classes,
    }
    positives, negatives = labels.totals()
    saved = Labels(labels.exhaustive, positives, negatives, arrays.save(folder, "labels", tables), classes)
    Manifest(images, saved, summary.counts()).write(folder)
    summary.location, summary.images, summary.classes = str(folder), len(labels), len(classes)
    summary.positives, summary.negatives = positives, negatives
    return summary


def publish_derived(
    folder: Location, source: Dataset, labels: LabelTable, classes: list[Class], summary: Summary
) -> Summary:
    """Publish new labels for the images of `source`, which stay where they are."""
    summary.notes.append(f"the images are shared with {source.location}, which must stay in place")
    return publish(folder, source.manifest.images.seen_from(source.folder, folder), labels, classes, summary)


def _check_free(folder: Location) -> None:
    if folder.is_local and Path(folder.path).is_file():
        raise UserError(f"{folder} is a file. Give a new or empty folder as --out.")
    found = folder.children()
    if MANIFEST in found:
        raise UserError(f"{folder} already holds a data set. Give another --out, or delete it first.")
    if found and UNFINISHED not in found:
        raise UserError(
            f"{folder} holds other files, such as {found[0]}. Give a new or empty folder as --out."
        )


@contextmanager
def _lock(work: Location) -> Iterator[None]:
    lock = ExitStack()
    try:
        Path(work.path).mkdir(parents=True, exist_ok=True)
        refusal = f"another run is writing {work / '..'}. Wait for it, or give another --out."
        lock.enter_context(locks.held_or_refused(Path(work.path) / _LOCK, refusal))
    except OSError as error:
        raise UserError(f"cannot write to {work / '..'}: {error.strerror}. Give another --out.") from None
    try:
        for scratch in Path(work.path).parent.glob(f"**/.*{PARTIAL}"):  # left by a killed run
            scratch.unlink()
        yield
    finally:
        lock.close()


def _tidy(folder: Location, existed: bool) -> None:
    """Remove our mark, unless there is something to continue from."""
    parts = [name for name in folder.children() if name != UNFINISHED]
    if MANIFEST not in parts:
        if any(name != "shards" or (folder / name).children() for name in parts):
            return
        for name in parts:
            (folder / name).remove()
    work = folder / UNFINISHED
    for name in work.children():
        (work / name).remove()
    if folder.is_local:
        work.remove()
        if MANIFEST not in parts and not existed:
            folder.remove()
