"""From chosen networks to a model folder with its scores, which appears whole or not at all."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Resize
from convsmith.core.trial import Trial
from convsmith.core.work import Footprint, Member, TrainingData
from convsmith.data.dataset import Dataset
from convsmith.engine.choosing import Choice, calibration_of
from convsmith.engine.costs import SLOW_TEST_SECONDS
from convsmith.engine.evaluation import Judged, decided, evaluate_on_test
from convsmith.engine.exporting import Exporter
from convsmith.engine.familiarity import familiar_file
from convsmith.engine.front import measuring_the_front
from convsmith.engine.suspects import ranking_suspects
from convsmith.runtime import CORES
from convsmith.runtime.familiar import FAMILIAR
from convsmith.store import Store, write_atomically
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError


@dataclass(frozen=True)
class Delivery:
    store: Store
    dataset: Dataset
    exporter: Exporter
    trainers: WorkerPool

    def __call__(self, choice: Choice, target: Path, with_suspects: bool = False) -> dict[str, Any]:
        """Returns the facts about the model."""
        context, dataset = self.exporter.context, self.dataset
        calibration = calibration_of(choice, context)
        paths = [str(self.store.trial_file(trial.id, "weights")) for trial in choice.trials]
        data, trials = _with_one_input(context.data, choice.trials)
        members = list(map(Member, trials, paths, [calibration.scale * scale for scale in choice.scales]))
        layout = replace(dataset.layout, height=data.problem.shape.height, width=data.problem.shape.width)
        rule, warnings = decided(choice, calibration, context, dataset)
        about = {
            "classes": dataset.classes,
            **rule,
            "familiar": True,
            "merged_classes": context.config.merge,
            "metric": context.metric,
            "preprocessing": vars(layout),
        }
        features = list(map(self.exporter.dispatcher.history.features, choice.trials))
        partial = target.with_name(f".{target.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            idle = self.exporter.workers if context.config.ray else self.trainers
            with ExitStack() as meanwhile:
                if with_suspects:
                    meanwhile.enter_context(ranking_suspects(context, self.exporter.dispatcher, choice.trials))
                seconds = context.measured.delivery(choice.trials[0]) / 2
                meanwhile.enter_context(measuring_the_front(self.exporter, idle, seconds))
                familiar = meanwhile.enter_context(ThreadPoolExecutor(1)).submit(familiar_file, data, features)
                written = self.exporter.write(data, members, about, partial, calibration.scale * choice.logits)
            write_atomically(partial / FAMILIAR, familiar.result())
            self.exporter.dispatcher.tick("test")
            on_card = functools.partial(self._on_card, partial, Path(data.path), written)
            best = evaluate_on_test(
                self.store, dataset, data.rows[data.folds == 0], choice, calibration, partial, written, on_card
            )
            best["caveats"] = warnings + best.get("caveats", [])
            _move_into_place(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return best

    def _on_card(self, folder: Path, pixels: Path, written: Footprint, rows: np.ndarray) -> Judged | None:
        """The model's answers, or None if they are left to the CPU."""
        context, seconds = self.exporter.context, written.latency * len(rows) / CORES
        try:
            if written.int8 or not context.measured.tests_on_card or seconds < SLOW_TEST_SECONDS:
                return None
            arguments = folder.absolute(), pixels.absolute(), rows
            task = Task("convsmith.export.scoring:answers_for", arguments, timeout=30 + seconds)
            return self.exporter.dispatcher.wait_for(self.trainers.submit(task), "test")
        except TaskError:
            return None
        finally:
            self.trainers.close()  # their memory is free for what is left


def _with_one_input(data: TrainingData, trials: list[Trial]) -> tuple[TrainingData, list[Trial]]:
    """The model takes the larger decoded size only if a member needs it. The others then shrink it for themselves."""
    shape, networks = data.problem.shape, [Architecture.parse(trial.architecture) for trial in trials]
    source = data.source_for(max((network.input_shape(shape) for network in networks), key=lambda seen: seen.area))
    if source is data:
        return data, trials
    return source, [
        trial
        if isinstance(network.layers[0], Resize)
        else replace(trial, architecture=f"{Resize(*shape[1:])} {network}")
        for trial, network in zip(trials, networks, strict=True)
    ]


def _move_into_place(folder: Path, target: Path) -> None:
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    folder.rename(target)
    shutil.rmtree(old, ignore_errors=True)
