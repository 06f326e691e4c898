"""What the report works out from a run: the network's drawing, which decisions mattered, the worst mistakes."""

import base64
import io
import json
import shlex
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convsmith.core import layers as L
from convsmith.core.config import Config
from convsmith.data.dataset import INDEX, Dataset

_MISTAKES = 24
_FLAGS = (
    "budget",
    "trials",
    "preset",
    "strategy",
    "space",
    "metric",
    "max_params",
    "max_latency",
    "max_size",
    "workers",
    "device",
)
_DATA_FLAGS: tuple[str, ...] = (
    "test",
    "test_fraction",
    "group_pattern",
    "guess_groups",
    "label_pattern",
    "crop",
    "image_size",
)
_DATA_FLAGS += ("path_column", "label_column", "group_column", "originals")


def drawing(chain: L.Chain, shape: L.Shape) -> list[dict[str, Any]]:
    """A box for each layer, with its output's shape. A block holds its branches."""
    boxes = []
    for layer, (before, out) in zip(chain, pairwise(L.shapes_along(chain, shape)), strict=True):
        name, _, arguments = str(layer).partition("(")
        box: dict[str, Any] = {"name": name, "arguments": arguments.rstrip(")"), "shape": out, "branches": []}
        if isinstance(layer, L.Block):
            box["arguments"] = f"{layer.times} passes" if isinstance(layer, L.Recurrent) else ""
            for count, branch in enumerate(layer.branches):
                given = L.Densely(layer.branches[:count]).cost(before).shape if isinstance(layer, L.Densely) else before
                box["branches"].append(drawing(branch, given))
        boxes.append(box)
    return boxes


def decisions_that_mattered(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each decision, the share of the scores' variance that it explains beyond chance (omega squared)."""
    scores: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in found:
        for name, value in (trial["answers"] or {}).items():
            scores[name][value].append(trial["score"])
    total = np.var([trial["score"] for trial in found]) * len(found) if found else 0
    rows = []
    for name, groups in scores.items():
        everything = np.concatenate(list(groups.values()))
        if total > 0 and 1 < len(groups) <= len(everything) / 2:
            within = sum(np.var(group) * len(group) for group in groups.values())
            noise = within / (len(everything) - len(groups))
            share = (everything.var() * len(everything) - within - (len(groups) - 1) * noise) / (total + noise)
            rows.append({"name": name, "share": share, "best": max(groups, key=lambda value: np.mean(groups[value]))})
    return sorted((row for row in rows if row["share"] > 0.005), key=lambda row: -row["share"])[:8]


def rank_agreement(scored: list[dict[str, Any]]) -> tuple[int, int]:
    """Of the pairs of candidates that were trained again for longer: how many kept their order, and how many in all."""
    merits = {trial["id"]: trial["merit"] for trial in scored}
    again = [trial for trial in scored if trial["stage"] == "tune" and trial["answers"] is None]
    both = np.array(list({t["parent"]: (merits[t["parent"]], t["merit"]) for t in again}.values())).reshape(-1, 2)
    short, longer = (np.sign(column[:, None] - column) for column in both.T)
    return int((short * longer > 0).sum()) // 2, int((short * longer != 0).sum()) // 2


def commonest_confusions(said: np.ndarray, labels: np.ndarray, classes: list[str]) -> list[tuple[str, str, int]]:
    pairs = Counter(zip(labels[said != labels].tolist(), said[said != labels].tolist(), strict=True))
    return [(classes[true], classes[taken], count) for (true, taken), count in pairs.most_common(10)]


def worst_mistakes(
    folder: Path, rows: np.ndarray, probabilities: np.ndarray, said: np.ndarray, labels: np.ndarray
) -> list[dict[str, Any]]:
    wrong = np.flatnonzero(said != labels)
    if not len(wrong) or not (folder / INDEX).exists():
        return []
    dataset = Dataset.load(folder)
    return [
        {
            "id": dataset.ids[rows[place]],
            "image": _thumbnail(dataset.pixels[rows[place]]),
            "true": dataset.classes[labels[place]],
            "said": dataset.classes[said[place]],
            "confidence": float(probabilities[place, said[place]]),
        }
        for place in wrong[(-probabilities[wrong, said[wrong]]).argsort()][:_MISTAKES]
    ]


def _thumbnail(pixels: np.ndarray) -> str:
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if pixels.dtype != np.uint8:
        low, high = np.quantile(pixels, (0.005, 0.995), axis=(0, 1))
        pixels = (255 * ((pixels - low) / (high - low + 1e-12)).clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(pixels)
    image.thumbnail((112, 112))
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return data_url("image/jpeg", file.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def repeat_command(config: dict[str, Any], data: str | None, private: bool) -> tuple[str, str]:
    """The command, and the config file that it needs for the settings that have no option."""
    usual = Config().stored()
    changed = {key: value for key, value in config.items() if value != usual[key] and key != "ray"}

    def shown(key: str, value: Any) -> str:
        if key in ("data", "test", "originals", "group_pattern", "label_pattern") and (private or value is None):
            return key.upper()
        if key in ("budget", "max_latency"):
            return f"{value:g}s"
        return shlex.quote(Path(value).name if key in ("data", "test", "originals") else str(value))

    architecture = changed.pop("architecture", None)
    words = [
        "convsmith",
        f"train {shlex.quote(architecture)}" if architecture else "search",
        shown("data", data),
        "--out run",
    ]
    words.append(f"--seed {changed.pop('seed', 0)}")
    words += [
        f"--{key.replace('_', '-')} {shown(key, changed.pop(key))}" for key in _FLAGS + _DATA_FLAGS if key in changed
    ]
    words += [f"--no-{name}" for name in ("pretrained", "int8") if not changed.pop(name, True)]
    words += ["--private"] * changed.pop("private", False)
    words += [f"--backbone {shlex.quote(_without_folders(name))}" for name in changed.pop("backbone", ())]
    lines = []
    for key, value in changed.items():
        own = {k: v for k, v in value.items() if v != (usual[key] or {}).get(k)} if isinstance(value, dict) else value
        lines.append(f"{key} = {_toml(own)}")
    return " ".join(words + ["--config settings.toml"] * bool(lines)), "\n".join(lines)


def _without_folders(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items() if item is not None) + " }"
        )
    return json.dumps(value, ensure_ascii=False)
