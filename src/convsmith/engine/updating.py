"""Start a run on grown or corrected data from what an earlier run learned."""

import shutil
from dataclasses import replace

import numpy as np

from convsmith.core.trial import Result
from convsmith.core.work import ImageFeatures
from convsmith.data.dataset import Dataset
from convsmith.data.keeping import rows_by_digest
from convsmith.data.splits import TRAIN
from convsmith.engine.history import TrialHistory
from convsmith.engine.sharing import shares_features
from convsmith.families import FAMILIES
from convsmith.store import Store


def inherit(store: Store, dataset: Dataset, earlier: Store, old: Dataset) -> bool:
    """Its trials inform the forecast and the strategy. Its members leave their features, or weights to go on from.

    False if the classes have changed, since the trials then say little and their networks don't fit.
    """
    store.set(test_looks=earlier.get("test_looks", 0))
    if dataset.classes != old.classes:
        return False
    earlier.own_backbones()
    history = TrialHistory(earlier)
    for trial in history.trials.values():
        unfinished = trial.result.state == "running"
        store.save(replace(trial, ended=0.0, result=Result("failed", error="stopped") if unfinished else trial.result))
    rows = rows_by_digest(old, dataset.digests.tolist())
    now_at = np.full(len(old.ids), -1)
    now_at[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
    # Weights that have seen an image, or its relative, would flatter any score that it is now part of.
    trained_on = old.splits == TRAIN
    known_ids = {name for name, trained in zip(old.ids, trained_on.tolist(), strict=True) if trained}
    was_trained_on = np.where(rows >= 0, trained_on[rows], [name in known_ids for name in dataset.ids])
    groups = {name for name, trained in zip(old.groups, trained_on.tolist(), strict=True) if trained and name}
    was_trained_on |= [name in groups for name in dataset.groups]  # its old images may all be gone
    unspoilt = (dataset.splits[was_trained_on] == TRAIN).all()
    (store.folder / "trials").mkdir(exist_ok=True)
    for trial in (history.trials[key] for key in (earlier.get("delivered") or {}).get("trials", ())):
        if shares_features(trial) and (known := history.features(trial)):
            kept = now_at[known.rows] >= 0
            own = ImageFeatures(now_at[known.rows][kept], known.features[kept])
            np.savez(store.trial_file(trial.id, "features"), **own._asdict())
        source = earlier.trial_file(trial.id, "unrefitted" if trial.fidelity.refit else "weights")
        if unspoilt and FAMILIES[trial.family].iterative and source.exists():
            shutil.copyfile(source, store.trial_file(trial.id, "inherited"))
    return True
