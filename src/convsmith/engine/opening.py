"""Get a session ready: workers, pretrained weights, the data and the machine's speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, TEACHERS, within
from convsmith.core.config import Config
from convsmith.core.errors import InputError
from convsmith.core.layers import Pretrained
from convsmith.core.work import Machine, Problem
from convsmith.data.audit import IMBALANCE
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.context import PlanningContext
from convsmith.engine.costs import Costs
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.downloads import Downloads
from convsmith.engine.history import TrialHistory
from convsmith.engine.progress import Clock, Listener, Status
from convsmith.engine.resources import acquire_resources
from convsmith.engine.rounds import Round
from convsmith.engine.session import Session
from convsmith.runtime import CORES
from convsmith.store import Store


@contextmanager
def opened(
    store: Store, config: Config, current: Round, clock: Clock, listener: Listener, get_dataset: Callable[[], Dataset]
) -> Iterator[Session]:
    """Workers start, and weights download, while the data is decoded."""
    known = store.get("backbones")
    wanted = _wanted_backbones(config) if known is None else []
    downloads = Downloads(wanted, listener.note) if wanted else None
    listener.status(Status("read", current.budget))
    with acquire_resources(config, with_timm=bool(wanted or known)) as resources:
        dataset = get_dataset()
        data = dataset.training_data(config.seed)
        _check_architecture(config, data.problem)
        if known is None:
            store.set(backbones=_available(downloads, wanted, config, listener))
        if resources.machine().device != store.get("machine", {}).get("device"):
            store.set(machine=vars(resources.machine()))
        counts = np.bincount(data.labels)
        lopsided = counts.max() >= IMBALANCE * counts[counts > 0].min()
        store.set(metric=config.metric or ("balanced_accuracy" if lopsided else "accuracy"))
        costs = Costs(Machine(**store.get("machine")), CORES, len(dataset.rows(TEST)), data.problem.shape.size)
        workers = len(resources.trainers), resources.threads, resources.most_threads
        context = PlanningContext(
            config, store.get("metric"), data, costs, store.get("backbones"), *workers, current.budget is not None
        )
        history = TrialHistory(store)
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
        yield Session(store, config, dataset, resources, context, dispatcher)


def _wanted_backbones(config: Config) -> list[str]:
    if config.architecture:
        names = [layer.name for layer in Architecture.parse(config.architecture) if isinstance(layer, Pretrained)]
        if names and not config.pretrained:
            raise InputError("the architecture has a Pretrained layer, which --no-pretrained forbids")
        return names
    if not config.pretrained or config.space not in ("auto", "pretrained"):
        return []
    racing = within(BACKBONES, config.max_params)
    return [name for name in BACKBONES if name in racing or (config.plan.distil and name in TEACHERS)]


def _available(downloads: Downloads | None, wanted: list[str], config: Config, listener: Listener) -> list[str]:
    needed = bool(wanted and config.architecture) or config.space == "pretrained"
    available = downloads.available(None if needed or not config.budget else config.budget / 5) if downloads else []
    if needed and (not within(available, config.max_params) or (config.architecture and available != wanted)):
        raise InputError("the pretrained weights aren't cached and can't be downloaded, or are over --max-params")
    if wanted and not available:
        listener.note("No pretrained weights are cached or could be downloaded, so the search goes on without them.")
    elif missing := [name for name in wanted if name not in available]:
        listener.note(f"Going on without {', '.join(missing)}, which didn't download in time.")
    return available


def _check_architecture(config: Config, problem: Problem) -> None:
    if config.architecture:
        architecture = Architecture.parse(config.architecture)
        architecture.check(problem.shape, problem.classes)
        if len(architecture.members) > 1:
            raise InputError("train takes one network: give one member of the Ensemble")
