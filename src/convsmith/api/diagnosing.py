"""What this machine has, and what a search would use of it."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from convsmith import __version__
from convsmith.core.backbones import DEFAULTS
from convsmith.core.config import Config, checked
from convsmith.core.errors import RunError
from convsmith.engine.downloads import is_cached
from convsmith.engine.resources import acquire_resources, usable_memory
from convsmith.runtime import CORES

_LIBRARIES = ("torch", "timm", "onnxruntime", "numpy", "pillow")
_EXTRAS = {"medical": ("pydicom", "nibabel", "imagecodecs", "tifffile"), "heic": ("pillow-heif",), "ray": ("ray",)}


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def doctor(**options: Any) -> dict[str, Any]:
    """It starts the workers as a search does. The options are `workers`, `device` and `ray`."""
    notes: list[str] = []
    would_use = None
    with acquire_resources(checked(Config, options), True, notes.append) as resources:
        try:
            machine = resources.machine()
            would_use = {"device": machine.device, "cards": machine.cards, "bfloat16": machine.bfloat16}
            would_use |= {"workers": len(resources.trainers), "threads": resources.threads}
        except RunError as error:
            notes.append(f"No search can run: {error}")
    return {
        "convsmith": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cores": CORES,
        "memory_gb": round(usable_memory() / 1e9, 1),
        "libraries": {name: _version(name) for name in _LIBRARIES},
        "extras": {extra: all(map(_version, names)) for extra, names in _EXTRAS.items()},
        "weights": {name: is_cached(name) for name in DEFAULTS},
        "would_use": would_use,
        "notes": notes,
    }
