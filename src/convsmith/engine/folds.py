"""Outer cross-validation: the whole search runs once without each fold, and its model answers for that fold."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from convsmith.core.errors import InputError
from convsmith.core.work import TrainingData
from convsmith.data.dataset import Dataset
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL, assign, stratified_group_split
from convsmith.engine.choosing import calibration_of, choose
from convsmith.engine.evaluation import decided, scores_of
from convsmith.engine.rounds import Round
from convsmith.engine.session import Session
from convsmith.runtime.decision import rule_of
from convsmith.store import CROSS_VALIDATION, DATABASE, OUT_OF_FOLD, Store, write_arrays
from convsmith.workers.tasks import Task

_ANSWERS = "answers.npz"
_DELIVERY_SECONDS = 8  # that the last search needs beyond a fold's


def outer_splits(dataset: Dataset, folds: int, val_fraction: float | None, seed: int) -> list[np.ndarray]:
    """For each fold the data's splits, with that fold as the test split. The real test split is in none."""
    rows = np.flatnonzero(dataset.splits < TEST)
    labels, clusters, result = dataset.labels[rows], dataset.clusters[rows], []
    parts = stratified_group_split(labels, clusters, [1 / folds] * (folds - 1), seed)
    for fold in range(folds):
        splits = np.full(len(dataset.splits), DROPPED)
        splits[rows] = own = assign(
            labels, clusters, np.where(parts == fold, "test", "").tolist(), 0, val_fraction, seed
        )
        if TEST not in own or VAL not in own or len(set(labels[own == TRAIN].tolist())) < 2:
            raise InputError(f"--folds {folds}: {len(set(clusters.tolist()))} independent images or groups are too few")
        result.append(splits)
    return result


@dataclass(frozen=True)
class CrossValidation:
    main: Session
    dataset: Dataset
    session_for: Callable[[Store, TrainingData, Round, int], Session]  # and the number of images that it will score

    def run(self, search: Callable[[Session], None]) -> None:
        """A resumed run goes on in the fold where it was stopped."""
        store, config = self.main.store, self.main.context.config
        if not config.folds or store.get(CROSS_VALIDATION):
            return
        answers = []
        for fold, splits in enumerate(outer_splits(self.dataset, config.folds, config.val_fraction, config.seed)):
            folder = store.folder / "folds" / str(fold + 1)
            if not (folder / _ANSWERS).exists():
                self.main.dispatcher.listener.note(f"Fold {fold + 1} of {config.folds}.")
                with Store(folder) if (folder / DATABASE).exists() else Store.create(folder) as own:
                    self._search(own, replace(self.dataset, splits=splits), config.folds - fold, search)
            with np.load(folder / _ANSWERS) as arrays:
                answers.append(dict(arrays))
        pooled = {name: np.concatenate([own[name] for own in answers]) for name in answers[0]}
        write_arrays(store.folder / OUT_OF_FOLD, labels=self.dataset.truth[pooled["rows"]], **pooled)
        flags = {"unsure": pooled["unsure"]} if config.target_accuracy else {}
        found = self.dataset.answered(pooled["rows"], pooled["probabilities"], pooled["votes"], flags)
        scores = scores_of(self.main.context.task, self.dataset.classes, config.normal, found)
        store.set(**{CROSS_VALIDATION: scores | {"folds": config.folds}})
        shutil.rmtree(store.folder / "folds")
        self.main.dispatcher.listener.note("The model from all the data.")

    def _round(self, store: Store, folds_left: int) -> Round:
        """Each search gets as long as the last one will, so that the score is that of the model's own making."""
        if stored := store.get("round"):
            return Round(**stored)
        current, now = self.main.dispatcher.round, self.main.dispatcher.clock()
        kept = _DELIVERY_SECONDS * self.main.context.costs.machine.python_slowness
        seconds = current.end and max((current.end - now - kept) / (folds_left + 1), 0.1)
        store.set(round=vars(own := Round(0, now, seconds, current.trials)))
        return own

    def _search(self, store: Store, dataset: Dataset, folds_left: int, search: Callable[[Session], None]) -> None:
        config, rows = self.main.context.config, dataset.rows(TEST)
        data = dataset.training_data(config.seed, self.main.context.data.problem.backbones)
        search(session := self.session_for(store, data, self._round(store, folds_left), len(rows)))
        context, dispatcher = session.context, session.dispatcher
        choice = choose(dispatcher.history, context)
        assert choice and context.shared
        unseen = replace(data, rows=rows, labels=np.zeros_like(rows), targets=None, folds=np.ones_like(rows))
        threads, futures, logits = max(context.most_threads // len(choice.trials), 1), [], 0.0
        for trial in choice.trials:
            arguments = unseen, trial, store.trial_file(trial.id, "weights").read_bytes(), context.shared.of(trial)
            task = Task("convsmith.training.held_out:logits_for", (*arguments, threads), timeout=3600)
            futures.append(dispatcher.worker_pool.submit(task))
        for trial, scale, future in zip(choice.trials, choice.scales, futures, strict=True):
            own, features = dispatcher.wait_for(future, "test")
            logits += scale * own
            context.shared.add(trial, features)
        calibration = calibration_of(choice, context)
        rule = rule_of({"classes": dataset.classes} | decided(choice, calibration, context, dataset)[0])
        probabilities = calibration.outputs(np.asarray(logits))
        answers = {
            "probabilities": probabilities,
            "votes": rule.votes(probabilities),
            "unsure": rule.unsure(probabilities),
        }
        write_arrays(store.folder / _ANSWERS, rows=rows, **answers)
