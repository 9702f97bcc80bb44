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
    notes: list[str] = field(default_factory=list)

    def drop(self, count: int, reason: str) -> None:
        self.dropped += count
        self.note(count, f"dropped, {reason}")

    def note(self, count: int, what: str) -> None:
        if count:
            self.notes.append(f"{what}: {count:,}")

    def __str__(self) -> str:
        lines = [
            f"images: {self.images:,} written, {self.missing:,} missing, {self.unreadable:,} unreadable",
            f"labels: {self.positives:,} positives and {self.negatives:,} negatives kept, "
            f"{self.dropped:,} dropped, {self.conflicts:,} in conflict",
            f"classes: {self.classes:,}",
            *self.notes,
        ]
        return "\n  ".join([f"Wrote {self.location}", *lines])
