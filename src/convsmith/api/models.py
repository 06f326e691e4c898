"""Predict with, and evaluate, an exported model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convsmith.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from convsmith import runtime
    from convsmith.data.listing import Entry, Skipped
    from convsmith.runtime.model import Answer


class Model:
    """A `model/` folder, wherever it has been moved. Predicting needs no torch, unless a GPU is the `device`."""

    def __init__(self, folder: str | os.PathLike[str], device: str | None = None) -> None:
        self.model_folder, self.device = Path(folder).absolute(), device or "cpu"

    @cached_property
    def _runtime(self) -> runtime.Model:
        from convsmith import runtime

        if not (self.model_folder / "model.json").is_file():
            raise InputError(f"{self.model_folder}: no model here. If it is an unfinished run, resume it")
        if self.device != "cpu":
            from convsmith.export.scoring import on_card

            return on_card(self.model_folder, self.device)
        try:
            (model := runtime.Model(self.model_folder)).session()
            return model
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(f"{self.model_folder}: the model can't be opened: {str(error)[:300]}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runtime"}

    @property
    def classes(self) -> list[str]:
        return self._runtime.classes

    def predict(self, images: Any) -> list[Any]:
        """For each image its class, its labels joined by ";", or its value.

        Images are paths, arrays, PIL images, bytes or open files: one alone, or in a list, array, frame or dataset.
        """
        return [answer.label for answer in self.answers(images)]

    def label(self, probabilities: np.ndarray) -> Any:
        """The answer for one row of `predict_proba`. Under any metric but accuracy, it needn't be the likeliest."""
        return self._runtime.label(probabilities)

    def predict_proba(self, images: Any) -> np.ndarray:
        """A row for each image and a column for each of `classes`."""
        if self._runtime.about.get("task") == "regression":
            raise InputError("a model for regression has no probabilities. Use predict or predict_interval")
        return self._outputs(images, len(self.classes))

    def predict_interval(self, images: Any) -> np.ndarray:
        """For regression: a row for each image, with the low and high end of its 90% prediction interval."""
        if self._runtime.about.get("task") != "regression":
            raise InputError("only a model for regression has prediction intervals")
        return self._outputs(images, 3)[:, 1:]

    def _outputs(self, images: Any, columns: int) -> np.ndarray:
        import numpy as np

        return np.array([answer.probabilities for answer in self.answers(images)]).reshape(-1, columns)

    def answers(self, images: Any) -> list[Answer]:
        """For each image its `probabilities`, its `label`, and its `flag`: empty, "unsure" or "unfamiliar"."""
        from convsmith.data.listing import Entry, Form, Skipped
        from convsmith.data.objects import sources_in

        layout = self._runtime.layout
        sources = sources_in(images, Form(layout.channels, bool(layout.grid)))
        rows = []
        for _, answer in self._answers(
            [Entry(getattr(s, "paths", [f"image {i}"])[0], s) for i, s in enumerate(sources)]
        ):
            if isinstance(answer, Skipped):
                raise InputError(f"{answer.id}: {answer.reason}")
            rows.append(answer)
        return rows

    def predict_files(self, inputs: list[Any], **options: Any) -> Iterator[tuple[str, np.ndarray | Skipped]]:
        """For files, folders, archives, manifests and .npz files: each id, and its probabilities or why it has none.

        The one option is `path_column`.
        """
        answers = self.answer_files(inputs, **options)
        return ((name, getattr(answer, "probabilities", answer)) for name, answer in answers)  # type: ignore[misc]

    def answer_files(self, inputs: list[Any], **options: Any) -> Iterator[tuple[str, Answer | Skipped]]:
        """The same, with whole `answers` in place of the probabilities."""
        from convsmith.data.sources import list_unlabelled, options_for

        layout, settings = self._runtime.layout, options_for(self._runtime, options)
        with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as scratch:
            listing = list_unlabelled(inputs, settings, Path(scratch), layout.channels)
            yield from ((skip.id, skip) for skip in listing.skipped)
            yield from ((entry.id, answer) for entry, answer in self._answers(listing.entries))

    def _answers(self, entries: list[Entry]) -> Iterator[tuple[Entry, Answer | Skipped]]:
        from convsmith import runtime
        from convsmith.data.listing import Skipped
        from convsmith.data.objects import fetched

        try:
            for entry, answer in zip(entries, self._runtime.answers(fetched(e.source) for e in entries), strict=True):
                yield entry, Skipped(entry.id, str(answer)) if isinstance(answer, runtime.Unreadable) else answer
        except runtime.MissingExtra as error:
            raise InputError(str(error)) from None

    def explain(self, inputs: Any, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Write a heat map over each image to a new folder `out`, with `index.csv`. Inputs are as for `predict_files`.

        Returns that table's rows as `pictures`, and the `skipped` files.
        """
        from convsmith.api.explaining import explain

        return explain(self._runtime, [inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(out), options)

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Metrics on labelled data, or on its test split if it has one.

        The options are those of the command: the patterns and columns, `guess_groups`, `merge` and `originals`.
        """
        from convsmith.api.evaluating import evaluate

        return evaluate(self._runtime, data, options, self._learned_digests())

    def _learned_digests(self) -> set[int] | None:
        return None  # a model carries nothing of its images

    def module(self) -> nn.Module:
        """The whole model in PyTorch: float32 NHWC images at the size in `model.json` in, its outputs out."""
        from convsmith.export.folder import read_module

        return read_module(self._runtime.folder)
