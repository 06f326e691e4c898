"""The options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

F = TypeVar("F", bound=Callable[..., None])


def _option(panel: str, kind: Any, metavar: str | None, text: str, *names: str) -> Any:
    return Annotated[kind | None, Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)]


Json = Annotated[bool, Option("--json", help="Print JSON.")]

PATHS = {"path_column": _option("Data", str, "NAME", "The table's column of paths or ids, if it isn't recognised.")}
LABELS = {
    **PATHS,
    "label_column": _option("Data", str, "NAME", "The table's column of labels."),
    "group_column": _option("Data", str, "NAME", "The table's column of groups, such as patients."),
    "label_pattern": _option("Data", str, "REGEX", "Its first capture in an image's path is the label."),
    "group_pattern": _option(
        "Data", str, "REGEX", "Its first capture in an image's path is the group, such as a patient."
    ),
    "guess_groups": _option(
        "Data", str, "all|names|pixels|none", "What may show that images are related. all by default."
    ),
    "merge": _option("Data", list[str], "NEW=OLD,OLD", "Join classes. May be repeated."),
    "originals": _option("Data", str, "FOLDER", "Read a named data set from its original files, with no download."),
}
DATA = {
    "test": _option("Data", str, "DATA", "A separate test set."),
    "test_fraction": _option(
        "Data", float, "F", "The share held out for the test: 0.2, at most 5,000 images. 0: none."
    ),
    "task": _option("Data", str, "NAME", "classification (the default), multilabel or regression."),
    "volumes": _option(
        "Data", bool, None, "Arrays, TIFF stacks and folders of DICOM files are volumes.", "--volumes/--no-volumes"
    ),
    **LABELS,
    "crop": _option("Data", int, "N", "Cut N x N pixels around the manifest's x and y, or a cube around x, y and z."),
    "image_size": _option("Data", int, "N", "Decode to the area of N x N pixels. By default as the budget allows."),
    "seed": _option("Data", int, "N", "For the split and the search. 0 by default."),
    "config": _option("Data", Path, "FILE.toml", "Any option, and every paper setting."),
}
TIME = {
    "budget": _option("Time", str, "90s|10m|2h", "Wall clock for the whole job. 10m unless --trials is given."),
    "trials": _option("Time", int, "N", "The number of candidates in the find stage."),
}
HARDWARE = {
    "workers": _option("Hardware", int, "N", "Worker processes. One for each core by default."),
    "device": _option("Hardware", str, "cpu|cuda|mps", "A GPU by default, if there is one."),
    "ray": _option("Hardware", str, "ADDRESS", "Run the trials on a Ray cluster."),
}
TRAINING = {
    "preset": _option("Model", str, "NAME", "A paper's settings: qpaper, metaqnn or bayespaper."),
    "metric": _option(
        "Model",
        str,
        "NAME",
        "accuracy, balanced_accuracy, auc or f1, by default as the class sizes suggest. For multilabel "
        "mean_average_precision, auc or f1. For regression mae or rmse.",
    ),
    "no_pretrained": _option(
        "Model", bool, None, "Use none of the default pretrained networks, and download nothing.", "--no-pretrained"
    ),
    "no_int8": _option("Model", bool, None, "Keep the model in float32, as OpenCV needs it.", "--no-int8"),
    "private": _option("Model", bool, None, "Keep images, file names and group ids out of the report.", "--private"),
    **HARDWARE,
}
DECISION = {
    "normal": _option("Decision", str, "CLASS", "The class of sound parts or healthy cases."),
    "sensitivity": _option("Decision", float, "0.98", "The share of other images that must not be called normal."),
    "target_accuracy": _option("Decision", float, "0.99", "Flag images as unsure until the rest are this accurate."),
    "folds": _option("Decision", int, "K", "Score by cross-validation, with the whole search inside each fold."),
}
SEARCH = {
    "strategy": _option(
        "Model",
        str,
        "NAME",
        "bayes (the default), qlearning, random, starts, grid, evolution, controller, hybrid or progressive.",
    ),
    "space": _option(
        "Model",
        str,
        "NAME",
        "auto (the default), modern, pretrained, subnetwork, residual, depthwise, dense, parallel, recurrent, cell, "
        "qpaper, metaqnn or bayespaper.",
    ),
    "backbone": _option(
        "Model",
        list[str],
        "NAME",
        "A timm name, an hf-hub: id or a folder of such weights joins the race. May be repeated.",
    ),
    "max_params": _option("Model", int, "N", "A hard limit on the model's parameters."),
    "max_size": _option("Model", str, "2MB", "A hard limit on the size of the ONNX file."),
    "max_latency": _option(
        "Model", str, "2ms", "A hard limit on the time for one image, on one thread of this machine."
    ),
}


def taking(*groups: dict[str, Any]) -> Callable[[F], F]:
    """Show Typer these options in place of a command's `**options`. One that isn't given arrives as None."""

    def declare(command: F) -> F:
        shared = {name: kind for group in groups for name, kind in group.items()}
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=k) for n, k in shared.items()
        ]
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        command.__annotations__ |= shared
        return command

    return declare
