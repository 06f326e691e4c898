"""Write a model's card, `README.md`, which travels with it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import DEFAULTS
from convsmith.core.config import Config, DataOptions
from convsmith.core.trial import Trial
from convsmith.families import FAMILIES
from convsmith.report import wording
from convsmith.report.repeating import repeat_command
from convsmith.report.verdict import verdict
from convsmith.store import BACKBONE_DESCRIPTIONS, Store, write_atomically

# By the start of timm's name for the architecture.
_CITATIONS = {
    r"vit_.*dinov2": "Oquab et al. 2023, DINOv2: Learning Robust Visual Features without Supervision",
    "resnet": "He et al. 2016, Deep Residual Learning for Image Recognition",
    "mobilenetv3": "Howard et al. 2019, Searching for MobileNetV3",
    "mobilenetv4": "Qin et al. 2024, MobileNetV4: Universal Models for the Mobile Ecosystem",
    "convnext": "Liu et al. 2022, A ConvNet for the 2020s",
    "inception_v3": "Szegedy et al. 2016, Rethinking the Inception Architecture for Computer Vision",
}
_KEPT_OPTIONS = ("int8", "normal", "sensitivity", "target_accuracy")


def _as_text(value: object) -> str:
    """A user's name for something, which Markdown must not read as its own."""
    return re.sub(r"([\\`*_\[\]<>|#&!~])", r"\\\1", " ".join(str(value).split()))


def _pretrained_part(record: dict[str, Any], role: str) -> dict[str, Any]:
    weights = record["weights"]
    citation = next((text for start, text in _CITATIONS.items() if re.match(start, weights["architecture"])), None)
    on_imagenet = bool(re.search(r"in(1|12|21|22)k|imagenet", weights["source"]))
    source = weights["source"] if weights["revision"] else Path(weights["source"]).name
    return weights | {"role": role, "citation": citation, "on_imagenet": on_imagenet, "source": source}


def _final_training(store: Store, trial: Trial, train_images: int, private: bool) -> tuple[str, str]:
    """With epochs in place of seconds."""
    stored = store.get("config")
    config = Config().stored() | {
        key: stored[key] for key in (*DataOptions.model_fields, *_KEPT_OPTIONS) if key in stored
    }
    images = train_images if FAMILIES[trial.family].iterative else train_images + trial.result.scored_on
    epochs = 1 if trial.result.scored_on > train_images else round(trial.result.images / images, 3)
    plan = {"find_epochs": 0.01, "finish_epochs": epochs, "tune_share": 0, "refit": trial.fidelity.refit}
    config["plan"] |= plan | {"adapt": False, "promote": False, "distil": False}
    config |= {"architecture": trial.architecture, "trials": 1, "recipe": trial.recipe}
    if (layer := Architecture.parse(trial.architecture).backbone) and layer.name not in DEFAULTS:
        config["backbone"] = stored["backbone"]
    return repeat_command(config | {"metric": store.get("metric")}, store.get("data"), private)


def write_card(store: Store, folder: Path, best: dict[str, Any]) -> None:
    about, audit = json.loads((folder / "model.json").read_text("utf-8")), store.get("audit")
    private, members = store.get("private", False), store.trials(best["trials"])
    parts = [_pretrained_part(record, "In the model") for record in about.get("backbones", ())]
    teacher = (store.get("teacher") or {}).get("architecture", "") * any(t.fidelity.distilled for t in members)
    described = store.get(BACKBONE_DESCRIPTIONS, [])
    parts += [_pretrained_part(record, "Its teacher") for record in described if f"({record['name']}," in teacher]
    hashes = {}
    for name in ("model.onnx", "model.py", "model.json"):
        with (folder / name).open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    title, scores = wording.held_out(best)
    pages = Environment(loader=PackageLoader("convsmith.report", "."), undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"text": _as_text, "percent": wording.percent, "interval": wording.interval}
    train_images = wording.split_sizes(audit)["train"]
    card = pages.get_template("card.md").render(
        about=about,
        best=best,
        audit=audit,
        verdict=verdict(best),
        scores=scores,
        score_lines=wording.score_lines(title, scores),
        size=wording.file_size(best),
        parts=parts,
        hashes=hashes,
        members=[(trial, *_final_training(store, trial, train_images, private)) for trial in members],
        facts={name: store.get(name) for name in ("created", "versions")},
    )
    write_atomically(folder / "README.md", card)
