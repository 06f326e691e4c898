"""Get a session ready: workers, pretrained weights, the data and the machine's speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.config import Config
from convsmith.core.errors import InputError
from convsmith.core.work import Machine, Problem
from convsmith.data.audit import IMBALANCE
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.backbones import BackboneSupply
from convsmith.engine.context import PlanningContext
from convsmith.engine.costs import Costs
from convsmith.engine.delivery import Delivery
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.exporting import Exporter
from convsmith.engine.footprints import Footprints
from convsmith.engine.history import TrialHistory
from convsmith.engine.progress import Clock, Listener, Status
from convsmith.engine.resources import acquire_resources
from convsmith.engine.rounds import Round
from convsmith.engine.session import Session
from convsmith.engine.timing import LATENCY_FACTORS
from convsmith.runtime import CORES
from convsmith.store import Store


@contextmanager
def opened(
    store: Store, config: Config, current: Round, clock: Clock, listener: Listener, get_dataset: Callable[[], Dataset]
) -> Iterator[Session]:
    """Workers start, and weights download, while the data is decoded."""
    supply = BackboneSupply(store, config, listener.note)
    listener.status(Status("read", current.budget))
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        acquire_resources(config, supply.needs_timm, listener.note) as resources,
    ):
        dataset = get_dataset()
        backbones = supply.names(resources.exporters)
        data = dataset.training_data(config.seed, store.own_backbones())
        _check_architecture(config, data.problem)
        if resources.machine().device != store.get("machine", {}).get("device"):
            store.set(machine=vars(resources.machine()))
        counts = np.bincount(data.labels)
        lopsided = counts.max() >= IMBALANCE * counts[counts > 0].min()
        store.set(metric=config.metric or ("balanced_accuracy" if lopsided else "accuracy"))
        costs = Costs(
            machine := Machine(**store.get("machine")),
            CORES,
            len(dataset.rows(TEST)),
            Footprints(machine, data.problem.shape, config.int8, store.get(LATENCY_FACTORS, {})),
            scored_values=data.problem.classes * (len(dataset.rows(TEST)) + int((data.folds == 0).sum())),
            tests_on_card=bool(resources.machine().cards and not config.ray),
        )
        workers = len(resources.trainers), resources.threads, resources.most_threads
        context = PlanningContext(
            config, store.get("metric"), data, costs, backbones, *workers, current.budget is not None
        )
        history = TrialHistory(store, costs.learn)
        dispatcher = Dispatcher(
            history,
            resources.trainers,
            data,
            clock,
            current,
            listener,
            assign=lambda trial: context.assignment(trial, history.record_to_beat(trial)),
            expected_seconds=context.expected_seconds,
        )
        exporter = Exporter(resources.exporters, context, dispatcher, Path(scratch))
        yield Session(store, context, dispatcher, exporter, Delivery(store, dataset, exporter, resources.trainers))


def _check_architecture(config: Config, problem: Problem) -> None:
    if config.architecture:
        architecture = Architecture.parse(config.architecture)
        architecture.check(problem.shape, problem.classes)
        if len(architecture.members) > 1:
            raise InputError("train takes one network: give one member of the Ensemble")
