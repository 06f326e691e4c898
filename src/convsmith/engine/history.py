"""The trials of a run, in memory and in the store, with the files that they may still need."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from convsmith.core.trial import Stage, Trial
from convsmith.core.work import Assignment, ImageFeatures, Outcome, Teacher
from convsmith.engine.sharing import SharedFeatures, shares_features
from convsmith.families import FAMILIES
from convsmith.store import TEACHER_FEATURES, TEACHER_WEIGHTS, Store, replacing, write_arrays, write_atomically


class TrialHistory:
    def __init__(
        self, store: Store, learn: Callable[[Trial], None] = lambda _: None, shared: SharedFeatures | None = None
    ) -> None:
        """`learn` is told every trial in the order in which they ended, those of earlier invocations too."""
        self.store, self._learn, self._shared = store, learn, shared
        self.trials = {trial.id: trial for trial in store.trials()}
        self.results = sum(trial.result.state != "running" for trial in self.trials.values())
        self.leaders: dict[str, Trial] = {}  # the best of each family in find and tune; their weights are kept
        self.best: Trial | None = None
        self.donor: Trial | None = None  # the first network from scratch, whose weights later designs may start from
        for trial in sorted(self.trials.values(), key=lambda trial: trial.arrival):
            self._rank(trial)
            if shared and shares_features(trial) and (features := self.features(trial)):
                shared.add(trial, features)

    def of(self, stage: Stage, round: int | None = None) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.stage == stage and round in (None, trial.round)]

    def add(self, trial: Trial) -> Trial:
        trial = replace(trial, id=len(self.trials) + 1, asked_after=self.results)
        self.store.save(trial)
        self.trials[trial.id] = trial
        return trial

    def record_to_beat(self, trial: Trial) -> float:
        leader = self.leaders.get(trial.family)
        return leader.merit if leader and trial.stage != "finish" else -math.inf

    def charge(self, trial: Trial, seconds: float) -> Trial:
        """Add the seconds of an attempt or a stretch that didn't end the trial."""
        trial = replace(trial, result=replace(trial.result, seconds=trial.result.seconds + seconds))
        self.store.save(trial)
        self.trials[trial.id] = trial
        return trial

    def close(self, trial: Trial, outcome: Outcome, now: float) -> Trial:
        """Files first, so that a recorded result always has them."""
        result = replace(outcome.result, seconds=trial.result.seconds + outcome.result.seconds)
        trial = replace(trial, result=result, ended=now, arrival=self.results + 1)
        if outcome.weights and outcome.logits is not None and trial.merit > self.record_to_beat(trial):
            write_atomically(self.store.trial_file(trial.id, "weights"), outcome.weights)
            with replacing(self.store.trial_file(trial.id, "logits")) as file:
                np.save(file, outcome.logits)
            if outcome.features:
                write_arrays(self.store.trial_file(trial.id, "features"), **outcome.features._asdict())
            if outcome.unrefitted:
                write_atomically(self.store.trial_file(trial.id, "unrefitted"), outcome.unrefitted)
        if self._shared and outcome.features:
            self._shared.add(trial, outcome.features)
        self.store.save(trial)
        self.trials[trial.id] = trial
        self.results += 1
        for kind in ("checkpoint", "progress"):
            self.store.trial_file(trial.id, kind).unlink(missing_ok=True)
        if beaten := self._rank(trial):
            self.discard_files(beaten)
        return trial

    def _rank(self, trial: Trial) -> Trial | None:
        """Returns the leader that this trial displaces."""
        self._learn(trial)
        if trial.scored and (self.best is None or trial.merit > self.best.merit):
            self.best = trial
        if trial.stage == "finish" or trial.merit <= self.record_to_beat(trial):
            return None
        beaten, self.leaders[trial.family] = self.leaders.get(trial.family), trial
        if beaten is None and FAMILIES[trial.family].carries_weights:
            self.donor = trial
        return None if beaten is self.donor else beaten

    def has_weights(self, trial: Trial) -> bool:
        return trial.scored and self.store.trial_file(trial.id, "weights").exists()

    def logits(self, trial: Trial) -> np.ndarray:
        return np.asarray(np.load(self.store.trial_file(trial.id, "logits")))

    def features(self, trial: Trial) -> ImageFeatures | None:
        if not (file := self.store.trial_file(trial.id, "features")).exists():
            return None
        with np.load(file) as arrays:
            return ImageFeatures(**arrays)

    def inherited(self) -> dict[str, Trial]:
        """The trials of an earlier run that have left weights to go on from, by architecture."""
        return {t.architecture: t for t in self.of("finish") if self.store.trial_file(t.id, "inherited").exists()}

    def progress(self, trial: Trial) -> tuple[float, float] | None:
        """A running member's latest epoch and loss."""
        with suppress(OSError, ValueError):
            epoch, loss = json.loads(self.store.trial_file(trial.id, "progress").read_text())
            return epoch, loss
        return None

    def supplied(self, job: Assignment) -> Assignment:
        """With the files that its trial trains from."""
        fidelity, checkpoint = job.trial.fidelity, self.store.trial_file(job.trial.id, "checkpoint")
        if job.trial.stage == "finish":
            job = replace(job, progress_path=str(self.store.trial_file(job.trial.id, "progress")))
        if checkpoint.exists():
            job = replace(job, checkpoint=checkpoint.read_bytes())
        elif fidelity.warm_start:
            donor = self.trials[fidelity.warm_start].architecture
            files = (self.store.trial_file(fidelity.warm_start, kind) for kind in ("inherited", "weights"))
            weights = next(filter(Path.exists, files)).read_bytes()
            job = replace(job, weights=weights, donor=None if donor == job.trial.architecture else donor)
        if fidelity.distilled:
            with np.load(self.store.folder / TEACHER_FEATURES) as arrays:
                named = [arrays[name] for name in arrays]
            file = self.store.folder / TEACHER_WEIGHTS
            live = (named[2], str(named[3]), file.read_bytes() if file.exists() else None) if named[2:] else ()
            job = replace(job, teacher=Teacher(named[0], named[1], *live))
        return job

    def discard_files(self, trial: Trial) -> None:
        if trial.id not in (self.store.get("delivered") or {}).get("trials", ()):
            for kind in ("weights", "logits", "features", "unrefitted"):
                self.store.trial_file(trial.id, kind).unlink(missing_ok=True)
