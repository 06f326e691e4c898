"""A decoded and split data set, and the part of it that a search may see."""

import json
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.core.backbones import Backbone
from convsmith.core.layers import Shape
from convsmith.core.work import Problem, TrainingData
from convsmith.data.listing import Finding, Skipped
from convsmith.data.splits import DROPPED, FOLDS, SPLITS, TEST, TRAIN, VAL, evenly_shuffled, stratified_group_split
from convsmith.runtime import Layout
from convsmith.store import write_atomically
from convsmith.tasks import task_named
from convsmith.tasks.base import Answered

PIXELS, DETAIL, INDEX = "images.npy", "detail.npy", "index.json"
_ARRAYS = ("labels", "splits", "clusters", "digests", "targets")
_SCALING_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    layout: Layout
    classes: list[str]
    ids: list[str]
    groups: list[str]  # the name of each image's cluster, where it is a patient, a part or the like
    labels: np.ndarray  # the classes, or another task's strata
    splits: np.ndarray
    clusters: np.ndarray  # images that share a number are linked, as copies or by their group
    digests: np.ndarray
    sizes: dict[str, int]
    modes: dict[str, int]
    skipped: list[Skipped]
    findings: list[Finding]
    stamps: dict[str, list[int]]  # see `changes`
    detail: Layout | None = None  # a larger size, at which large images were decoded too
    detail_digests: list[int] = field(default_factory=list)
    task: str = "classification"
    targets: np.ndarray | None = None  # where they aren't the labels

    @property
    def truth(self) -> np.ndarray:
        return self.labels if self.targets is None else self.targets

    def label(self, truth: Any) -> str | float:
        """Of one image's truth."""
        return task_named(self.task).label(truth, self.classes)

    def answered(
        self, rows: np.ndarray, outputs: np.ndarray, votes: np.ndarray, flags: dict[str, np.ndarray] | None = None
    ) -> Answered:
        groups = np.array([self.groups[row] for row in rows])
        return Answered(outputs, votes, self.truth[rows], self.clusters[rows], groups, flags or {})

    def file_for(self, layout: Layout) -> Path:
        """The images as a model with this layout takes them."""
        return self.folder / (DETAIL if layout == self.detail else PIXELS)

    def digests_of(self, rows: np.ndarray) -> set[int]:
        """At either size."""
        return {*self.digests[rows].tolist(), *(self.detail_digests[row] for row in rows if self.detail)}

    @cached_property
    def pixels(self) -> np.ndarray:
        return np.asarray(np.load(self.folder / PIXELS, mmap_mode="r"))

    @cached_property
    def _units(self) -> list[str | None]:
        """A name for each image's cluster, or None if it stands alone. Copies go by the id of the first."""
        _, firsts, members, sizes = np.unique(self.clusters, return_index=True, return_inverse=True, return_counts=True)
        taken = set(self.groups)
        names = [self.groups[row] or self.ids[row] + "'" * (self.ids[row] in taken) for row in firsts.tolist()]
        return [names[member] if sizes[member] > 1 else None for member in members.tolist()]

    def rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def training_data(self, seed: int, backbones: tuple[Backbone, ...] = ()) -> TrainingData:
        rng = np.random.default_rng(seed)
        train, val = (rows[evenly_shuffled(self.labels[rows], rng)] for rows in map(self.rows, (TRAIN, VAL)))
        train_folds = 1 + stratified_group_split(
            self.labels[train], self.clusters[train], [1 / (FOLDS - 1)] * (FOLDS - 2), seed
        )
        # Evenly from all training images, and all of them when they are few.
        sample = self.pixels[np.sort(train[: max(16, _SCALING_VALUES // self.pixels[0].size)])]
        values = sample.reshape(-1, self.layout.channels)
        mean, std = np.array([(c.mean(dtype=np.float64), c.std(dtype=np.float64)) for c in values.T]).T
        shape = Shape(self.layout.channels, self.layout.height, self.layout.width)
        scaling = tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist())
        rows = np.concatenate([val, train])
        folds = np.concatenate([np.zeros(len(val), int), train_folds])
        detail = Shape(shape.channels, self.detail.height, self.detail.width) if self.detail else None
        problem = Problem(shape, len(self.classes), *scaling, self.layout.eight_bit, backbones, detail, self.task)
        target_scaling = task_named(self.task).scaling_of(self.truth[train])
        problem = replace(problem, target_scaling=target_scaling, grid=self.layout.grid)
        detail_path = str(self.folder / DETAIL) if detail else None
        targets = None if self.targets is None else self.targets[rows]
        return TrainingData(problem, str(self.folder / PIXELS), rows, self.labels[rows], folds, detail_path, targets)

    def summary(self) -> dict[str, Any]:
        """The audit, without the list of samples."""

        def by_class(rows: np.ndarray) -> dict[str, int]:
            counts = task_named(self.task).counts(self.truth[rows], len(self.classes))
            return dict(zip(self.classes, counts.tolist(), strict=True))

        return {
            "classes": by_class(np.flatnonzero(self.splits != DROPPED)),
            "splits": {name: by_class(self.rows(split)) for split, name in enumerate(SPLITS)},
            "task": self.task,
            "images": {name: len(self.rows(split)) for split, name in enumerate(SPLITS)},
            "strata": self._strata(),
            "groups": len(set(self._units) - {None}),
            "input": vars(self.layout),
            "sizes": self.sizes,
            "modes": self.modes,
            "skipped": [skip._asdict() for skip in self.skipped],
            "findings": [finding._asdict() | {"examples": list(finding.examples)} for finding in self.findings],
        }

    def _strata(self) -> dict[str, list[int]]:
        """Where there are no classes: the images of each range of values, in each split."""
        task = task_named(self.task)
        members = [self.labels == stratum for stratum in np.unique(self.labels) if not task.has_classes]
        counts = (np.bincount(self.splits[own], minlength=DROPPED)[:DROPPED].tolist() for own in members)
        return {
            task.stratum_name(self.truth[own], self.classes): count for own, count in zip(members, counts, strict=True)
        }

    def samples(self) -> list[dict[str, Any]]:
        """In the order in which the data lists them, which `stamps` has."""
        place = {name: place for place, name in enumerate(self.stamps)}
        rows = zip(self.ids, map(self.label, self.truth), self._units, self.splits.tolist(), strict=True)
        columns = sorted(rows, key=lambda row: place[row[0]])
        return [
            {"id": name, "label": label, "group": group, "split": SPLITS[split]}
            for name, label, group, split in columns
            if split <= TEST
        ]

    def save(self) -> None:
        record = {own.name: getattr(self, own.name) for own in fields(self) if own.name != "folder"}
        record |= {name: record[name].tolist() for name in _ARRAYS if record[name] is not None}
        write_atomically(self.folder / INDEX, json.dumps(record, default=vars))

    @classmethod
    def load(cls, folder: Path) -> "Dataset":
        record = json.loads((folder / INDEX).read_text())
        record |= {name: np.array(record[name]) for name in _ARRAYS if record.get(name) is not None}
        record["skipped"] = [Skipped(*skip) for skip in record["skipped"]]
        record["findings"] = [Finding(*finding) for finding in record["findings"]]
        return cls(folder, **record | {key: Layout(**record[key]) for key in ("layout", "detail") if record.get(key)})


def commonest(values: list[str], most: int = 20) -> dict[str, int]:
    counts = Counter(values)
    top = dict(counts.most_common(most))
    return top | ({"other": len(values) - sum(top.values())} if len(counts) > most else {})
