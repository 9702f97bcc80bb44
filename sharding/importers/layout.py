"""Which columns of a table hold the images, the labels and the values. Where that is in doubt, it asks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from sharding.errors import UserError, quoted
from sharding.images import is_image_name
from sharding.importers.image_names import ImageNames
from sharding.importers.sheet import Sheet, trimmed
from sharding.importers.tags import LIST_SEPARATOR
from sharding.importers.values import BLANKS, is_value, number
from sharding.options import Reading

_IMAGE = re.compile(r"(image|img|file|photo|picture)(id|name|path|file|filename|index)?|path|fname|name|id")
_LABEL = re.compile(
    r"(finding|attribute)?(label|class|tag|category|categorie|attribute)(e?s)?(name|id)?s?\d*"
)
_VALUE = re.compile(r"value|present|presence|confidence|score|probability")
_ASIDE = re.compile(r"|id|index|unnamed:\d+|indexlevel\d+|(note|remark|comment)s?|split")
_SAMPLE_CELLS = 1 << 18


@dataclass(frozen=True)
class Layout:
    """Positions of columns. A long table has `labels` and perhaps a `value`; a wide one has `classes`."""

    image: int
    labels: list[int] = field(default_factory=list)
    value: int | None = None
    classes: list[int] = field(default_factory=list)
    unlisted: list[int] = field(default_factory=list)  # columns of values that are no listed class


def is_familiar(name: str) -> bool:
    return any(words.fullmatch(_word(name)) for words in (_IMAGE, _LABEL, _VALUE))


def is_plural(name: str) -> bool:
    return _word(name).endswith("s") and not _word(name).endswith("ss")


def find_layout(
    sheet: Sheet, images: ImageNames, reading: Reading, is_class: Callable[[str], bool] | None
) -> Layout:
    """`is_class` is given if the classes are listed."""
    if any(map(is_image_name, sheet.header)):
        raise UserError(
            f"{sheet.path} begins with {quoted(sheet.header)}, not a header. Name the columns above it."
        )
    ignored = set(map(sheet.position, reading.ignore_columns))
    labels, classes = (
        list(map(sheet.position, names)) for names in (reading.label_columns, reading.class_columns)
    )
    value = sheet.position(reading.value_column) if reading.value_column else None
    if classes and (labels or value is not None):
        raise UserError(
            "--class-column is for a column a class, and excludes --label-column and --value-column."
        )
    taken = {*ignored, *labels, *classes, value}
    free = [at for at in range(len(sheet.header)) if at not in taken]
    image = (
        sheet.position(reading.image_column) if reading.image_column else _image_column(sheet, images, free)
    )
    if classes:
        return Layout(image, classes=classes)
    columns = _Columns(sheet, image, [at for at in free if at != image and sheet.header[at]], is_class)
    return columns.long(labels, value) if labels else columns.unaided(value)


def _word(name: str) -> str:
    return re.sub(r"[\s_-]", "", name[:100].casefold())


def _image_column(sheet: Sheet, images: ImageNames, free: list[int]) -> int:
    """The column that names the most images. One called `image` needs to name only one."""
    sample = sheet.frame.head(min(max(_SAMPLE_CELLS // len(sheet.header), 20), 1000)).collect()

    def named(at: int) -> list[str]:
        return [
            cell
            for cell in (cell.strip() for cell in sample[str(at)].unique() if cell)
            if images.ends_like_an_image(cell)
        ]

    if sheet.has("image") and (at := sheet.position("image")) in free and named(at):
        return at
    scores = {}
    for at in free:
        found = named(at)
        familiar = bool(_IMAGE.fullmatch(_word(sheet.header[at])))
        if familiar or any(cell not in ("0", "1") for cell in found):
            # Row numbers and class numbers can match `7.jpg` by chance, which a whole file name cannot.
            scores[at] = (
                any(map(is_image_name, found)),
                bool(found) and familiar,
                len(found),
                _word(sheet.header[at]) == "image",
            )
    best = [at for at in scores if scores[at] == max(scores.values())]
    if not best:
        raise UserError(
            f"{sheet.path}: none of the columns {quoted(sheet.header)} names an image in {images.within}. "
            "Check the images, or name the column with --image-column."
        )
    files = [sample[str(at)].str.extract(r"([^/\\]*?)(?:\.\w+)?$") for at in best]
    if rivals := [at for at, own in zip(best, files, strict=True) if not own.equals(files[0])]:
        raise _ask(
            sheet,
            "two columns may name the image",
            *(_flag("image", sheet, at) for at in (best[0], rivals[0])),
        )
    return best[0]


class _Columns:
    """The columns whose part no flag has settled."""

    def __init__(
        self, sheet: Sheet, image: int, free: list[int], is_class: Callable[[str], bool] | None
    ) -> None:
        self.sheet, self.image, self.is_class = sheet, image, is_class
        self.listed = {at for at in free if is_class and is_class(sheet.header[at])}
        self.free = [at for at in free if at in self.listed or not _ASIDE.fullmatch(_word(sheet.header[at]))]

    def unaided(self, value: int | None) -> Layout:
        sheet = self.sheet
        named = [at for at in self._called(_LABEL) if at not in self.listed]
        if sheet.has("label") and sheet.has("value") and (label := sheet.position("label")) in named:
            return self.long([label], value)
        if self.listed and value is None and not self.listed <= set(self._text):
            unlisted = [at for at in self._binary if at in self._filled and at not in self.listed]
            return Layout(self.image, classes=sorted(self.listed), unlisted=unlisted)
        labels = [at for at in named if at in self._text]
        if labels:
            return self.long(self._one_of(labels), value, asked=False)
        values = [at for at in self._binary if at not in named]
        if value is None and len(named) == 1 and not any(at in self._filled for at in values):
            if self.is_class or is_plural(sheet.header[named[0]]):
                return self.long(named, None)
            raise _ask(
                sheet,
                f"{quoted(sheet.header[named[0]])} may hold class numbers, or be a class itself",
                _flag("label", sheet, named[0]),
                _flag("class", sheet, named[0]),
            )
        if value is None and len(named) == len(values) == 1 and values == self._called(_VALUE):
            return self.long(named, values[0])
        is_long = value is not None or not self._binary or self._binary == self._called(_VALUE)
        if self._text and (is_long or (len(self._binary) == 1 and self._repeats)):
            return self.long(self._one_of(self._text), value, asked=False)
        if len(self._binary) == len(self._text) == 1:
            text, binary = self._text[0], self._binary[0]
            if self.is_class:
                return self.long([text], binary)
            raise _ask(
                sheet,
                f"{quoted(sheet.header[binary])} may be a class, "
                f"or the value of the class in {quoted(sheet.header[text])}",
                _flag("class", sheet, binary),
                f"{_flag('label', sheet, text)} {_flag('value', sheet, binary)}",
            )
        if value is not None or not self._binary or self._binary == self._called(_VALUE):
            raise UserError(
                f"{sheet.path} has the columns {quoted(sheet.header)}, and none of labels. Add one."
            )
        return Layout(self.image, classes=self._binary)

    def long(self, labels: list[int], value: int | None, asked: bool = True) -> Layout:
        """Unless the user has `asked` for these label columns, another of 0 and 1 raises a doubt."""
        sheet = self.sheet
        if value is None and sheet.has("value") and sheet.position("value") in self.free:
            value = sheet.position("value")
        if value is None:
            value = next((at for at in self._called(_VALUE) if at not in labels), None)
        if value is not None or asked:
            return Layout(self.image, labels, value)
        others = [at for at in self.free if at not in labels and self._may_deny(at, labels[0])]
        # Beside an image's one list of tags, such a column is a remark like `is_valid`.
        if len(others) == 1 and is_plural(sheet.header[labels[0]]) and not self._repeats:
            return Layout(self.image, labels)
        if len(others) == 1:
            raise _ask(
                sheet,
                f"{quoted(sheet.header[others[0]])} may say whether each label is present, or be a remark",
                _flag("value", sheet, others[0]),
                _flag("ignore", sheet, others[0]),
            )
        if others := [at for at in others if at in self._binary]:
            raise _ask(
                sheet,
                f"the classes may be those in {quoted(sheet.header[labels[0]])}, or the columns of 0 and 1",
                _flag("label", sheet, labels[0]),
                _flag("ignore", sheet, labels[0]),
            )
        return Layout(self.image, labels)

    def _one_of(self, candidates: list[int]) -> list[int]:
        """The column of labels, or the numbered columns that share them, such as `tag1` and `tag2`."""
        header = self.sheet.header
        if len({_word(header[at]).rstrip("0123456789") for at in candidates}) == 1:
            return candidates
        if is_class := self.is_class:
            sample = self.sheet.frame.head(1000).collect()
            naming = [
                at
                for at in candidates
                if any(
                    is_class(tag.strip(" '\"[]"))
                    for cell in sample[str(at)].drop_nulls().unique()
                    for tag in (cell, *re.split(f"[,;| {LIST_SEPARATOR}]", cell))
                )
            ]
            if len(naming) == 1:
                return naming
        raise _ask(
            self.sheet,
            "several columns may hold the labels",
            *(_flag("label", self.sheet, at) for at in candidates[:4]),
        )

    def _may_deny(self, at: int, label: int) -> bool:
        """Whether reading the column as values could make a label anything but present."""
        if at not in self._filled:
            return False
        rows = self.sheet.frame.filter(self.sheet.column_at(label) != "")
        rows = rows.select(image=self.sheet.column_at(self.image), cell=self.sheet.column_at(at))
        cells = rows.select(pl.col("cell").unique()).collect()["cell"]
        if self._filled[at] >= 0.5:
            return any(number(cell) != 1 for cell in cells)
        # Verdicts in other words, or scores, differ between an image's rows, as facts about the image do not.
        if (
            len(cells) > 3
            and not cells.cast(pl.Float64, strict=False).is_between(0, 1).fill_null(False).all()
        ):
            return False
        return (
            rows.filter(pl.col("cell") != "")
            .unique()
            .select(pl.col("image").is_duplicated().any())
            .collect()
            .item()
        )

    def _called(self, words: re.Pattern[str]) -> list[int]:
        return [at for at in self.free if words.fullmatch(_word(self.sheet.header[at]))]

    @cached_property
    def _filled(self) -> dict[int, float]:
        """For each column that is not all blank, the share of its filled cells that are values."""
        if not self.free:
            return {}
        cells = self.sheet.frame.select(map(str, self.free)).unpivot().drop_nulls("value")
        kinds = cells.group_by("variable", "value").len().with_columns(value=trimmed(pl.col("value")))
        shares = kinds.filter(~pl.col("value").is_in(BLANKS)).group_by("variable")
        share = (pl.col("len") * is_value(pl.col("value"))).sum() / pl.col("len").sum()
        return {int(at): value for at, value in shares.agg(share=share).collect().rows()}

    @cached_property
    def _binary(self) -> list[int]:
        """Mostly values. The other cells are slips, which are reported with their lines."""
        return [at for at in self.free if self._filled.get(at, 1) >= 0.5]

    @cached_property
    def _text(self) -> list[int]:
        return [at for at in self.free if self._filled.get(at, 1) < 0.5]

    @cached_property
    def _repeats(self) -> bool:
        images = self.sheet.column_at(self.image)
        return self.sheet.frame.filter(images != "").select(images.is_duplicated().any()).collect().item()


def _flag(part: str, sheet: Sheet, at: int) -> str:
    return f"--{part}-column {quoted(sheet.header[at])}"


def _ask(sheet: Sheet, doubt: str, *flags: str) -> UserError:
    return UserError(f"{sheet.path}: {doubt}. Pass {', or '.join(flags)}.")
