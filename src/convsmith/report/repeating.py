"""The command that repeats a run."""

import json
import shlex
from pathlib import Path
from typing import Any

from convsmith.core.config import Config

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
    "normal",
    "sensitivity",
    "target_accuracy",
    "folds",
    "workers",
    "device",
)
_DATA_FLAGS: tuple[str, ...] = (
    "task",
    "test",
    "test_fraction",
    "group_pattern",
    "guess_groups",
    "label_pattern",
    "crop",
    "image_size",
)
_DATA_FLAGS += ("path_column", "label_column", "group_column", "originals")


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
    words += ["--volumes" if changed.pop("volumes") else "--no-volumes"] if "volumes" in changed else []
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
