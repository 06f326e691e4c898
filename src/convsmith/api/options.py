"""Keywords and a config file, as one set of values."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data.arrays import Arrays
from convsmith.data.sources import Data
from convsmith.engine.presets import layered

_PATHS = ("test", "originals")


def gathered(config_file: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords win over the file. Paths become absolute, so that a run resumes from any directory."""
    sources = [_normalised(_read(Path(config_file)), Path(config_file).parent)] if config_file else []
    return layered(*sources, _normalised(keywords, Path()))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _normalised(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    out = {key.replace("-", "_"): value for key, value in values.items()}
    if not isinstance(out.get("test"), str | os.PathLike | None):
        raise InputError("test= takes a path. For data in memory, pass {'train': ..., 'test': ...} as the data")
    for name in ("pretrained", "int8", "volumes"):
        if (refused := out.pop(f"no_{name}", None)) is not None:
            out[name] = not refused
    if isinstance(given := out.get("backbone"), str | os.PathLike | list | tuple):
        names = given if isinstance(given, list | tuple) else [given]
        out["backbone"] = [located(name, base) if isinstance(name, str | os.PathLike) else name for name in names]
    return out | {key: located(out[key], base) for key in _PATHS if isinstance(out.get(key), str | os.PathLike)}


def located(path: str | os.PathLike[str], base: Path = Path()) -> str:
    """A name such as `digits` stays a name."""
    full = base / Path(path).expanduser()
    return os.path.abspath(full) if full.exists() else os.fspath(path)


def as_data(data: Any, options: DataOptions) -> Data:
    """Makes a path absolute, and the planted set, which needs a network."""
    if isinstance(data, str) and data == "planted" and not os.path.exists(data):
        from convsmith.training.planted import plant

        return Arrays(*plant(options.planted, options.seed))
    return located(data) if isinstance(data, str | os.PathLike) else data
