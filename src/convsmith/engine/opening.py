"""Get a session ready: workers, pretrained weights, the data and the machine's speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from convsmith.core.architecture import Architecture
from convsmith.core.config import Config
from convsmith.core.errors import InputError, suggestion
from convsmith.core.work import Machine, Problem, TrainingData
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.backbones import BackboneSupply
from convsmith.engine.context import PlanningContext
from convsmith.engine.costs import Costs
from convsmith.engine.delivery import Delivery
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.exporting import Exporter
from convsmith.engine.folds import CrossValidation
from convsmith.engine.footprints import Footprints
from convsmith.engine.history import TrialHistory
from convsmith.engine.progress import Clock, Listener, Status
from convsmith.engine.resources import acquire_resources
from convsmith.engine.rounds import Round
from convsmith.engine.session import Session
from convsmith.engine.sharing import SharedFeatures
from convsmith.engine.timing import LATENCY_FACTORS
from convsmith.runtime import CORES
from convsmith.store import EARLIER, Store
from convsmith.tasks import task_named


@contextmanager
def opened(
    store: Store,
    config: Config,
    current: Round,
    clock: Clock,
    listener: Listener,
    get_dataset: Callable[[], Dataset],
    search: Callable[[Session], None] | None = None,
) -> Iterator[Session]:
    """Workers start, and weights download, while the data is decoded.

    `search` is run in each outer fold, if there are any, and then in the session.
    """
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
        store.set(metric=config.metric or task_named(dataset.task).default_metric(data.truth))
        costs = Costs(
            machine := Machine(**store.get("machine")),
            CORES,
            len(dataset.rows(TEST)),
            Footprints(machine, data.problem.shape, config.int8, store.get(LATENCY_FACTORS, {})),
            scored_values=data.problem.classes * (len(dataset.rows(TEST)) + int((data.folds == 0).sum())),
            tests_on_card=bool(resources.machine().cards and not config.ray),
        )
        if config.normal is not None and config.normal not in dataset.classes:
            raise InputError(f"--normal: no class '{config.normal}'. {suggestion(config.normal, dataset.classes)}")
        workers = len(resources.trainers), resources.threads, resources.most_threads
        shared = SharedFeatures() if config.folds or store.get(EARLIER) else None

        def session_for(own: Store, data: TrainingData, current: Round, fold_images: int = 0) -> Session:
            priced = replace(costs, test_images=fold_images, exports=False) if fold_images else costs
            history, timed = TrialHistory(own, costs.learn, shared), current.budget is not None
            context = PlanningContext(
                config, store.get("metric"), data, priced, backbones, *workers, timed, shared, history.inherited()
            )
            dispatcher = Dispatcher(
                history,
                resources.trainers,
                data,
                clock,
                current,
                listener,
                assign=lambda trial: context.assignment(trial, history.record_to_beat(trial)),
                expected_seconds=context.expected_seconds,
                run_store=store,
            )
            exporter = Exporter(resources.exporters, context, dispatcher, Path(mkdtemp(dir=scratch)))
            return Session(own, context, dispatcher, exporter, Delivery(own, dataset, exporter, resources.trainers))

        session = session_for(store, data, current)
        if search:
            CrossValidation(session, dataset, session_for).run(search)
            search(session)
        yield session


def _check_architecture(config: Config, problem: Problem) -> None:
    if config.architecture:
        architecture = Architecture.parse(config.architecture)
        architecture.check(problem.shape, problem.classes)
        if (layer := architecture.volume) and (layer.rows, layer.columns) != problem.grid:
            grid = (
                f"these volumes' slices lie in {problem.grid} rows and columns" if problem.grid else "these are images"
            )
            raise InputError(f"{layer} doesn't fit: {grid}")
        if len(architecture.members) > 1:
            raise InputError("train takes one network: give one member of the Ensemble")
