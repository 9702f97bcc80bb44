"""What a command that makes a data set reports at its end."""

from dataclasses import dataclass, field


@dataclass
class Summary:
    location: str = ""
    images: int = 0
    missing: int = 0  # named by the annotations, but not found
    unreadable: int = 0
    classes: int = 0
    positives: int = 0
    negatives: int = 0
    dropped: int = 0  # labels left out, for the reasons in `notes`
    conflicts: int = 0  # image-class pairs that were given both values
    without_rows: int = 0  # images that are samples though the annotations do not name them
    notes: list[str] = field(default_factory=list)

    def drop(self, count: int, reason: str) -> None:
        self.dropped += count
        self.note(count, f"dropped, {reason}")

    def note(self, count: int, what: str) -> None:
        if count:
            self.notes.append(f"{what}: {count:,}")

    def counts(self) -> dict[str, int]:
        """What the data set's tables cannot tell later."""
        return {
            "images_missing": self.missing,
            "images_unreadable": self.unreadable,
            "images_without_rows": self.without_rows,
            "labels_dropped": self.dropped,
            "labels_in_conflict": self.conflicts,
        }

    def __str__(self) -> str:
        lines = [
            f"images: {self.images:,} written, {self.missing:,} missing, {self.unreadable:,} unreadable"
            + f"; {self.without_rows:,} of those written have no row" * bool(self.without_rows),
            f"labels: {self.positives:,} positives and {self.negatives:,} negatives kept, "
            f"{self.dropped:,} dropped, {self.conflicts:,} in conflict",
            f"classes: {self.classes:,}",
            f"unknown labels: {self.images * self.classes - self.positives - self.negatives:,}",
            *self.notes,
        ]
        return "\n  ".join([f"Wrote {self.location}", *lines])
