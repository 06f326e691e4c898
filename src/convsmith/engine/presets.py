"""The papers' settings. A preset is only a set of config values, and the user's own come first."""

from collections.abc import Mapping
from typing import Any

from convsmith.core.config import DEFAULT_BUDGET, Config, checked
from convsmith.core.errors import InputError, suggestion
from convsmith.engine.parameters import FIXED_SHARE, fixed_share
from convsmith.spaces import ONLY_BACKBONES, SPACE_NAMES, WITH_BACKBONES
from convsmith.spaces.tuning import check_ranges
from convsmith.strategies import STRATEGIES
from convsmith.tasks import Classification, task_named

CUSTOM = "custom:"  # leads the name of a space or strategy that was passed as a class

_PLAIN_PLAN = dict.fromkeys(("promote", "stop_hopeless", "smooth_score", "adapt", "grow", "distil", "refit"), False)
_PLAIN_PLAN_AND_ONE_MODEL = _PLAIN_PLAN | {"ensemble": 1}
_ADAM = {
    "optimiser": "adam",
    "schedule": "constant",
    "init": "xavier",
    "weight_decay": 0,
    "label_smoothing": 0,
    "shift": 0,
}
_PAPER_Q = {
    "gamma": 1,
    "jitter": 0,
    "near_best": 0,
    "final_epsilon": 0.1,
    "replays": 100,
    "state": "layer",
    "reward": "score",
    "update": "bellman",
    "schedule": "table",
}
_NO_TUNING = {"find_share": 0.92, "tune_share": 0, "tune_ratio": 0}

PRESETS: dict[str, dict[str, Any]] = {
    "qpaper": {
        "strategy": "qlearning",
        "space": "qpaper",
        "metric": "accuracy",
        "qlearning": _PAPER_Q | {"alpha": 0.1},
        "recipe": _ADAM | {"rate": 1e-4, "batch": 128},
        "plan": _PLAIN_PLAN_AND_ONE_MODEL | _NO_TUNING | {"find_epochs": 10, "finish_epochs": 10},
    },
    "metaqnn": {
        "strategy": "qlearning",
        "space": "metaqnn",
        "metric": "accuracy",
        "qlearning": _PAPER_Q | {"alpha": 0.01},
        "recipe": _ADAM
        | {"rate": 1e-3, "batch": 128, "restarts": 5, "schedule": "step", "weight_decay": 5e-4, "mirror": True},
        "plan": _PLAIN_PLAN_AND_ONE_MODEL | _NO_TUNING | {"find_epochs": 20, "finish_epochs": 20},
    },
    "bayespaper": {
        "strategy": "bayes",
        "space": "bayespaper",
        "metric": "accuracy",
        "recipe": _ADAM | {"rate": 1e-3, "batch": 32, "mirror": True, "flip": True, "turn": True, "contrast": 0.2},
        "plan": _PLAIN_PLAN_AND_ONE_MODEL
        | {"find_share": 0.25, "tune_share": 0.6, "tune_ratio": 1000 / 600, "stop_hopeless": True}
        | {"find_epochs": 40, "tune_epochs": 60, "finish_epochs": 10_000, "patience": 50}
        | {"copies": 8, "train_further": True},
        "tune": {
            "filters1": [16, 32, 48, 64],
            "filters2": [32, 64, 96, 128],
            "filters3": [64, 128, 192, 256],
            "kernel": [3, 5, 7],
            "rate": {"low": 1e-5, "high": 1e-2, "log": True},
            "dropout": {"low": 0, "high": 0.7},
            "dense": [64, 128, 256, 512],
            "weight_decay": {"low": 1e-6, "high": 1e-2, "log": True},
        },
    },
}

# What a paper's space chooses from, with or without its preset.
_LAYERS: dict[str, dict[str, Any]] = {
    "metaqnn": {"filters": (64, 128, 256, 512), "kernels": (1, 3, 5), "depth": 12},
    "bayespaper": {"filters": (32, 64, 128), "kernels": (3, 5, 7), "dense": (128,), "dense_layers": 3, "dropout": 0.25},
}


def layered(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Later values win, key by key within a section. `tune` and `merge` are lists of things, so they go whole."""
    values: dict[str, Any] = {}
    for source in sources:
        for key, value in source.items():
            if isinstance(value, Mapping) and isinstance(values.get(key), Mapping) and key not in ("tune", "merge"):
                values[key] = {**values[key], **value}
            elif value is not None:
                values[key] = value
    return values


def configure(options: Mapping[str, Any]) -> Config:
    values = layered(PRESETS.get(str(options.get("preset")), {}), options)
    values = layered({"layers": _LAYERS.get(str(values.get("space")), {})}, values)
    if "budget" not in values and "trials" not in values:
        values["budget"] = DEFAULT_BUDGET
    if values.get("folds"):  # every image is held out once anyway
        values.setdefault("test_fraction", 0)
    config = checked(Config, values)
    task = task_named(config.task)
    if config.metric and config.metric not in task.metrics:
        if options.get("metric"):
            raise InputError(f"--metric {config.metric} is none of {task.name}'s: {', '.join(task.metrics)}")
        config = config.model_copy(update={"metric": None})  # a preset's
    if task is not Classification and (config.normal is not None or config.target_accuracy):
        raise InputError(f"--normal and --target-accuracy are for classification, and not for --task {task.name}")
    if config.sensitivity and config.normal is None:
        raise InputError("--sensitivity needs --normal: the class that other images must not be taken for")
    for option, value, known in (("space", config.space, SPACE_NAMES), ("strategy", config.strategy, STRATEGIES)):
        if value not in known and not value.startswith(CUSTOM):
            raise InputError(f"--{option}: '{value}' is unknown. {suggestion(value, known)}")
    if config.backbone and not config.architecture and config.space not in WITH_BACKBONES:
        raise InputError("--backbone joins the spaces auto, pretrained and subnetwork only")
    if config.space in ONLY_BACKBONES and not (config.pretrained or config.backbone):
        raise InputError(f"--space {config.space} and --no-pretrained contradict each other")
    if sum(fixed_share(config.plan, stage) for stage in FIXED_SHARE) >= 1:
        raise InputError("plan.find_share and plan.tune_share must leave some time for the finish")
    check_ranges(config.tune or {})
    return config
