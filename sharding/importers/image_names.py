"""Finding the image that a text in a table stands for."""

from functools import cached_property
from pathlib import Path

import polars as pl

from sharding.importers.lookup import lookup, plain_paths, without_folders, without_suffix
from sharding.spreadsheet import unescape

_PROBES = 100  # names from which a common start is guessed


class ImageNames:
    def __init__(self, names: list[str], within: str, folder: Path | None = None) -> None:
        """`within` tells the user where the images are."""
        self.names, self.within, self.folder = names, within, folder
        self._paths = plain_paths(names)

    def find(self, texts: pl.Series) -> pl.DataFrame:
        """For the distinct `texts`, `image` and `row`: its position, AMBIGUOUS, or null."""
        found = _joined(texts.to_frame("image"), pl.col("image"), self._whole)
        if not found["row"].null_count():
            return found
        lost = found.filter(pl.col("row").is_null()).select("image")
        escaped = {text: unescape(text) for text in lost["image"].filter(lost["image"].str.starts_with("'"))}
        image = pl.col("image").replace(escaped) if escaped else pl.col("image")
        if start := self._common_start(lost["image"], everything=len(lost) == len(found)):
            image = image.str.strip_prefix(start)
        again = _joined(lost, image, self._whole)
        bare = _joined(again.filter(pl.col("row").is_null()).select("image"), image, self._bare)
        return pl.concat([found.drop_nulls("row"), again.drop_nulls("row"), bare])

    def ends_like_an_image(self, text: str) -> bool:
        """A quick test, for telling which column holds the images."""
        return text.replace("\\", "/").rpartition("/")[2] in self._endings

    @cached_property
    def _endings(self) -> set[str]:
        return set(self._bare["key"])

    @cached_property
    def _whole(self) -> pl.DataFrame:
        return lookup(self._paths, without_suffix(self._paths))

    @cached_property
    def _bare(self) -> pl.DataFrame:
        files = without_folders(self._paths)
        return lookup(files, without_suffix(files))

    def _common_start(self, texts: pl.Series, everything: bool) -> str:
        """The folders above the images' own, with which the table's paths begin.

        They must end in that folder's name. If it has been renamed, they must lead to every image named,
        and not be the name of a folder beside it: `train/1.jpg` is never `val/1.jpg`.
        """
        paths = texts.filter(texts.str.contains("/", literal=True)).sort()
        if self.folder:
            for name in dict.fromkeys([self.folder.absolute().name, self.folder.resolve().name]):
                if name and len(own := paths.filter(("/" + paths).str.contains(f"/{name}/", literal=True))):
                    probes = own.gather_every(len(own) // _PROBES + 1)
                    starts = [s for path in probes for s in _starts(path) if f"/{s}".endswith(f"/{name}/")]
                    return max(dict.fromkeys(starts), key=lambda start: self._count(probes, start))
        for start in _starts(paths[0]) if everything and len(paths) else ():
            beside = self.folder and (self.folder.resolve().parent / Path(start).name).is_dir()
            if not (beside and Path(start).name) and self._count(texts, start) == len(texts):
                return start
        return ""

    def _count(self, texts: pl.Series, start: str) -> int:
        return int(
            texts.filter(texts.str.starts_with(start))
            .str.strip_prefix(start)
            .is_in(self._whole["key"].implode())
            .sum()
        )


def _starts(path: str) -> list[str]:
    return [path[: at + 1] for at, character in enumerate(path[:4096]) if character == "/"]


def _joined(texts: pl.DataFrame, key: pl.Expr, keys: pl.DataFrame) -> pl.DataFrame:
    return texts.with_columns(key=key).join(keys, on="key", how="left").select("image", row="at")
