"""convsmith as a scikit-learn classifier and regressor."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from convsmith.api.models import Model
from convsmith.api.running import search
from convsmith.store import DATABASE


class _ImageEstimator(BaseEstimator):  # type: ignore[misc]
    """X is an array of images, or a sequence of paths, arrays or PIL images. No test split is held out.

    A pickle carries the model along.

    Args:
        budget: Wall clock for one fit, such as "90s". Ten minutes unless `trials` is given.
        trials: The number of candidates to try.
        seed: For the validation split and the search.
        strategy: A name such as "qlearning", or a subclass of Strategy.
        space: A name such as "modern", or a subclass of NetworkSpace.
        preset: A paper's settings: "qpaper", "metaqnn" or "bayespaper".
        metric: What is optimised, and what `predict` serves. By default as the class sizes suggest.
        max_params: A hard limit on the model's parameters.
        max_latency: A hard limit on the time for one image, such as "2ms".
        max_size: A hard limit on the ONNX file, such as "2MB".
        pretrained: False trains from scratch, and downloads nothing.
        volumes: X holds volumes, or with False images that have many channels.
        workers: Worker processes. One for each core by default.
        device: "cpu", "cuda" or "mps". A GPU by default, if there is one.
        out: The run's folder; later fits go to `out-2`, `out-3` and so on. By default a temporary one, which lasts
            as long as the estimator.
        progress: Show the search on stderr.
        options: Any other keywords of `convsmith.search`.
    """

    def __init__(
        self,
        budget: str | float | None = None,
        *,
        trials: int | None = None,
        seed: int = 0,
        strategy: Any = None,
        space: Any = None,
        preset: str | None = None,
        metric: str | None = None,
        max_params: int | None = None,
        max_latency: str | float | None = None,
        max_size: str | int | None = None,
        pretrained: bool = True,
        volumes: bool | None = None,
        workers: int | None = None,
        device: str | None = None,
        out: str | Path | None = None,
        progress: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.budget = budget
        self.trials = trials
        self.seed = seed
        self.strategy = strategy
        self.space = space
        self.preset = preset
        self.metric = metric
        self.max_params = max_params
        self.max_latency = max_latency
        self.max_size = max_size
        self.pretrained = pretrained
        self.volumes = volumes
        self.workers = workers
        self.device = device
        self.out = out
        self.progress = progress
        self.options = options

    def _search(self, X: Any, y: Any, groups: Any, task: str) -> Self:
        options = {name: value for name, value in self.get_params(deep=False).items() if name not in ("out", "options")}
        options = {"test_fraction": 0, "task": task, **options, **(self.options or {})}
        with _free_folder(Path(self.out or self._temporary_folder())) as folder:
            self.run_: Model = search((X, y, groups), folder, **options)
        return self

    def _temporary_folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="convsmith-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        if run := state.pop("run_", None):
            state["model_files"] = {
                path.name: path.read_bytes() for path in run.model_folder.iterdir() if path.is_file()
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("model_files", None)
        super().__setstate__({"volumes": None} | state)
        if files:
            self.run_ = Model(self._temporary_folder())
            for name, content in files.items():
                (self.run_.model_folder / name).write_bytes(content)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array, tags.input_tags.string = False, True, True
        return tags


class ImageClassifier(ClassifierMixin, _ImageEstimator):  # type: ignore[misc]
    __doc__ = _ImageEstimator.__doc__

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`y` has a class for each image, or a column of 0 and 1 for each label.

        Images of one group never lie in both the training and the validation split.
        """
        self.multilabel_ = type_of_target(y) == "multilabel-indicator"
        if self.multilabel_:
            flags = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
            self.classes_ = np.arange(flags.shape[1])
            return self._search(X, flags, groups, "multilabel")
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        return self._search(X, numbers, groups, "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        known = self.run_.predict_proba(_batch(X))
        probabilities = np.zeros((len(known), len(self.classes_)))
        probabilities[:, list(map(int, self.run_.classes))] = known  # a class may have had no readable image
        return probabilities if self._is_multilabel else probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Under any metric but accuracy, the answer needn't be the likeliest class."""
        check_is_fitted(self)
        answers = self.run_.predict(_batch(X))
        if self._is_multilabel:
            return np.array([np.isin(self.classes_.astype(str), answer.split(";")) for answer in answers], int)
        return np.asarray(self.classes_[list(map(int, answers))])

    @property
    def _is_multilabel(self) -> bool:
        return getattr(self, "multilabel_", False)  # earlier pickles don't say

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class ImageRegressor(RegressorMixin, _ImageEstimator):  # type: ignore[misc]
    __doc__ = _ImageEstimator.__doc__

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Images of one group never lie in both the training and the validation split."""
        return self._search(X, column_or_1d(y, dtype=np.float64, warn=True), groups, "regression")

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.run_.predict(_batch(X)))

    def predict_interval(self, X: Any) -> np.ndarray:
        """The low and high end of each image's 90% prediction interval."""
        check_is_fitted(self)
        return self.run_.predict_interval(_batch(X))


def _batch(X: Any) -> Any:
    """An array's first axis is always the images, even where its shape could be that of one image."""
    return list(X) if getattr(X, "ndim", 0) > 2 else X


@contextmanager
def _free_folder(out: Path) -> Iterator[Path]:
    """The first of `out`, `out-2` and so on that has no run, and that no clone in another process has claimed."""
    out = out.resolve()
    for number in count(1):
        folder = out.with_name(out.name + f"-{number}" * (number > 1))
        claim = FileLock(Path(tempfile.gettempdir(), f"convsmith-{sha256(bytes(folder)).hexdigest()[:16]}.lock"), 0)
        with suppress(Timeout), claim:
            if not (folder / DATABASE).exists():
                yield folder
                return
