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


class Model:
    """A `model/` folder, wherever it has been moved. Predicting needs no torch."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.model_folder = Path(folder).absolute()

    @cached_property
    def _runtime(self) -> runtime.Model:
        from convsmith import runtime

        if not (self.model_folder / "model.json").is_file():
            raise InputError(f"{self.model_folder}: no model here. If it is an unfinished run, resume it")
        try:
            return runtime.Model(self.model_folder)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(f"{self.model_folder}: the model can't be opened: {str(error)[:300]}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runtime"}

    @property
    def classes(self) -> list[str]:
        return self._runtime.classes

    def predict(self, images: Any) -> list[str]:
        """A class name for each image: paths, arrays, PIL images, bytes or open files, or one of them alone.

        They may come in a list, an array, a data frame or a dataset.
        """
        return list(map(self.label, self.predict_proba(images)))

    def label(self, probabilities: np.ndarray) -> str:
        """The class for one row of `predict_proba`. Under any metric but accuracy, it needn't be the likeliest."""
        return self._runtime.label(probabilities)

    def predict_proba(self, images: Any) -> np.ndarray:
        """A row for each image and a column for each of `classes`."""
        import numpy as np

        from convsmith.data.listing import Entry, Skipped
        from convsmith.data.objects import sources_in

        sources = sources_in(images, self._runtime.layout.channels)
        rows = []
        for _, answer in self._answers(
            [Entry(getattr(s, "paths", [f"image {i}"])[0], s) for i, s in enumerate(sources)]
        ):
            if isinstance(answer, Skipped):
                raise InputError(f"{answer.id}: {answer.reason}")
            rows.append(answer)
        return np.array(rows).reshape(len(rows), len(self.classes))

    def predict_files(self, inputs: list[Any], **options: Any) -> Iterator[tuple[str, np.ndarray | Skipped]]:
        """For files, folders, archives, manifests and .npz files: each id, and its probabilities or why it has none.

        The one option is `path_column`.
        """
        from convsmith.core.config import DataOptions, checked
        from convsmith.data.sources import list_unlabelled

        layout = self._runtime.layout
        settings = checked(DataOptions, options | {"crop": layout.crop})
        with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as scratch:
            listing = list_unlabelled(inputs, settings, Path(scratch), layout.channels)
            yield from ((skip.id, skip) for skip in listing.skipped)
            yield from ((entry.id, answer) for entry, answer in self._answers(listing.entries))

    def _answers(self, entries: list[Entry]) -> Iterator[tuple[Entry, np.ndarray | Skipped]]:
        from convsmith import runtime
        from convsmith.data.listing import Skipped
        from convsmith.data.objects import fetched

        try:
            for entry, answer in zip(entries, self._runtime.each(fetched(e.source) for e in entries), strict=True):
                yield entry, Skipped(entry.id, str(answer)) if isinstance(answer, runtime.Unreadable) else answer
        except runtime.MissingExtra as error:
            raise InputError(str(error)) from None

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Metrics on labelled data, or on its test split if it has one.

        The options are those of the command: the patterns and columns, `guess_groups`, `merge` and `originals`.
        """
        from convsmith.api.evaluating import evaluate

        return evaluate(self._runtime, data, options, self._learned_digests())

    def _learned_digests(self) -> set[int] | None:
        return None  # a model carries nothing of its images

    def module(self) -> nn.Module:
        """The whole model in PyTorch: float32 NHWC images at the size in `model.json` in, probabilities out."""
        from convsmith.export.folder import read_module

        return read_module(self._runtime.folder)
