"""Heat maps as pictures in a folder."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import runtime
from convsmith.core.errors import InputError
from convsmith.data.listing import Entry, Skipped
from convsmith.data.objects import fetched
from convsmith.data.sources import list_unlabelled, options_for
from convsmith.report.pictures import fitted_size, picture
from convsmith.report.tables import csv_file

COLUMNS = ("id", "label", "picture", "x", "y", "z")
_SMALLEST, _LARGEST = 224, 1024  # of a picture's longer side


def explain(model: runtime.Model, inputs: list[Any], out: Path, options: dict[str, Any]) -> dict[str, Any]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds files. Choose another --out")
    settings, rows = options_for(model, options), list[dict[str, Any]]()
    with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as scratch:
        listing = list_unlabelled(inputs, settings, Path(scratch), model.layout.channels)
        skipped = list(listing.skipped)
        try:
            for part in runtime.in_parallel(lambda pair: _drawn(model, *pair, out), enumerate(listing.entries, 1), 1):
                skipped += [own for own in part if isinstance(own, Skipped)]
                rows += [own for own in part if isinstance(own, dict)]
        except runtime.MissingExtra as error:
            raise InputError(str(error)) from None
        except OSError as error:
            raise InputError(f"--out {out}: {error.strerror}") from None
    if not rows:
        raise InputError("no readable image among the inputs")
    (out / "index.csv").write_bytes(csv_file([rows[0], *(row.values() for row in rows)]))
    return {"pictures": rows, "skipped": [skip._asdict() for skip in skipped]}


def _drawn(model: runtime.Model, number: int, entry: Entry, out: Path) -> dict[str, Any] | Skipped:
    layout, source = model.layout, fetched(entry.source)
    try:
        pixels, (height, width), *_, voxel_at = model.prepared(source)
        height, width = pixels.shape[:2] if voxel_at else (height, width)
        size = fitted_size(
            height, width, int(np.clip(max(height, width), _SMALLEST * (3 if voxel_at else 1), _LARGEST))
        )
        finer = height * width > 2 * layout.height * layout.width
        shown = runtime.load(source, size[::-1], layout.crop, layout.format_version).pixels if finer else pixels
    except runtime.Unreadable as error:
        return Skipped(entry.id, str(error))
    label, heat = model.heat(pixels)
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    x, y = int((column + 0.5) * width / layout.width), int((row + 0.5) * height / layout.height)
    if layout.crop and not voxel_at and (centre := getattr(source, "centre", None)):
        x, y = (own + int(middle + 0.5) - layout.crop // 2 for own, middle in zip((x, y), centre, strict=False))
    name = f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', Path(entry.id).stem)[:60]}.png"
    out.mkdir(parents=True, exist_ok=True)
    picture(shown, size, heat).save(out / name, compress_level=1)
    point = voxel_at(int(row), int(column)) if voxel_at else (x, y)
    return dict(zip(COLUMNS, (entry.id, label, name, *point), strict=False))
