"""The data audit, with no training."""

import os
import tempfile
from pathlib import Path
from typing import Any

from convsmith.api.options import as_data, gathered
from convsmith.data.preparation import prepare
from convsmith.engine.presets import configure


def inspect(data: Any, *, config: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
    """The classes, the split that `search` would use with the same options, and what is wrong with the data."""
    settings = configure(gathered(config, options))
    with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as folder:
        dataset = prepare(as_data(data, settings), settings, Path(folder))
        return dataset.summary() | {"samples": dataset.samples()}
