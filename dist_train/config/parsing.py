"""From `[CONFIG] [key=value ...]` to a checked config."""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dist_train.config.schema import Config
from sharding.errors import UserError, quoted
from sharding.storage import expanded

COMMAND_LINE = "the command line"
MAX_CONFIG_BYTES = 1 << 20
MAX_KEY = 100
NULLS = ("", "~", "null", "Null", "NULL")
PATHS = (
    "data.train",
    "data.val",
    "data.cache_dir",
    "model.weights",
    "exposure.weights",
    "exposure.cache_dir",
    "run.dir",
)
Located = tuple[Any, str]
"""A value, and where it was given."""


def parse(arguments: Sequence[str]) -> Config:
    """Settings from a YAML file or a recipe's name, then from `key=value` words; the last one counts."""
    settings: dict[str, Located] = {}
    for position, word in enumerate(arguments):
        if position == 0 and ("=" not in word or (word.endswith((".yaml", ".yml")) and Path(word).is_file())):
            settings = _read(_locate(word))
        elif "=" in word:
            key, _, value = word.partition("=")
            settings[key] = (None if value in NULLS else value, COMMAND_LINE)
        else:
            raise UserError(f"'{word}' is not key=value. Write: [CONFIG] key=value ..., with no space at =.")
    return _check(settings)


def configure(values: Mapping[str, Any]) -> Config:
    """A config from Python values by dotted key."""
    return _check({key: (value, "the settings") for key, value in values.items()})


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}


def _locate(word: str) -> Path:
    if Path(word).is_file():
        return Path(word)
    if word in recipes():
        return recipes()[word]
    raise UserError(
        f"'{word}' is neither a file, a recipe nor key=value. Give a YAML file or one of: "
        f"{', '.join(recipes())}."
    )


def _read(path: Path) -> dict[str, Located]:
    """Values stay text until their key's type is known, so that a folder named `007` keeps its name."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a config. Give a YAML file of settings.")
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Nest each key once, under its section.") from None
    except yaml.YAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if getattr(error, "problem_mark", None) else ""  # type: ignore[attr-defined]
        problem = getattr(error, "problem", None) or "not UTF-8 text"
        raise UserError(f"{path}{where}: {problem}. Correct the YAML there.") from None
    settings: dict[str, Located] = {}

    def visit(node: yaml.Node, keys: tuple[str, ...], line: int) -> None:
        key, where = ".".join(keys), f"{path}, line {line}"
        if isinstance(node, yaml.MappingNode) and len(keys) < 2:
            for name, value in node.value:
                if not isinstance(name, yaml.ScalarNode):
                    raise UserError(f"{path}, line {name.start_mark.line + 1}: a key must be a plain word.")
                visit(value, (*keys, str(name.value)), name.start_mark.line + 1)
        elif not isinstance(node, yaml.ScalarNode) or not keys:
            raise UserError(f"{where}: expected `key: value`. Nest each key once, under its section.")
        elif key in settings:
            raise UserError(f"{where}: {key} is already set at {settings[key][1]}. Keep one of them.")
        elif not node.tag.endswith(":null"):
            settings[key] = (node.value, where)
        elif key not in Config.model_fields:
            settings[key] = (None, where)

    if root is not None:
        visit(root, (), root.start_mark.line + 1)
    return settings


def _check(settings: Mapping[str, Located]) -> Config:
    known = list(Config().flat())
    nested: dict[str, dict[str, Any]] = {}
    for key, (value, where) in settings.items():
        if key not in known:
            raise UserError(f"{where}: there is no key {key[:MAX_KEY]}. {_suggest(key, known)}")
        if key in PATHS and str(value).startswith("~"):
            expanded(value)  # Refused here, before any of the places that use it.
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = str(value) if isinstance(value, Path) else value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        remedy = re.sub("^(Input|Value error,)", "It", first["msg"])
        raise UserError(
            f"{settings[key][1]}: {key} cannot be {quoted(settings[key][0])}. {remedy}."
        ) from None


def _suggest(key: str, known: list[str]) -> str:
    plain = key[:MAX_KEY].lower().lstrip("-").replace("-", "_")
    name = plain.rpartition(".")[2]
    initials = {"".join(word[0] for word in other.split(".")[1].split("_")): other for other in known}
    close = (
        difflib.get_close_matches(plain, known, 1, 0.85)
        or [other for other in known if name in other.split(".")]
        or ([initials[name]] if name in initials else difflib.get_close_matches(plain, known, 1, 0.5))
    )
    return f"Did you mean {' or '.join(close)}?" if close else "`softexposure keys` lists them."
