"""Which pretrained networks a run has: the default ones that are wanted and at hand, and the user's own."""

import hashlib
import os
from collections.abc import Callable

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import DEFAULTS, TEACHERS, Backbone, register, within
from convsmith.core.config import Config
from convsmith.core.errors import InputError, RunError
from convsmith.core.layers import Pretrained
from convsmith.engine.downloads import Downloads
from convsmith.spaces import ONLY_BACKBONES, WITH_BACKBONES
from convsmith.store import BACKBONE_DESCRIPTIONS, Store
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError

_AVAILABLE = "backbones"  # the store's fact
_SHARE_OF_BUDGET = 0.2  # that a run waits for downloads


class BackboneSupply:
    """Starts the downloads at once, so that they overlap with decoding the data."""

    def __init__(self, store: Store, config: Config, note: Callable[[str], None]) -> None:
        self._store, self._config, self._note = store, config, note
        self._known: list[str] | None = store.get(_AVAILABLE)
        self._wanted = _wanted_defaults(config) if self._known is None else []
        self._downloads = Downloads(self._wanted, note) if self._wanted else None

    @property
    def needs_timm(self) -> bool:
        return bool(self._wanted or self._known or self._config.backbone)

    def names(self, workers: WorkerPool) -> list[str]:
        """The user's own come first. A run keeps the ones that it began with."""
        if self._known is not None:
            for backbone in self._store.own_backbones():
                _check_unchanged(backbone)
            return self._known
        own = list({backbone.name: backbone for backbone in self._described(workers)}.values())
        register(own)
        if too_large := [b.name for b in own if not within([b.name], self._config.most_params)]:
            self._note(f"{', '.join(too_large)} can't be cut down to the limit, so the search goes on without it.")
        backbones = own + [DEFAULTS[name] for name in self._available_defaults(own)]
        names = [backbone.name for backbone in backbones]
        self._store.set(**{_AVAILABLE: names, BACKBONE_DESCRIPTIONS: [backbone.stored() for backbone in backbones]})
        return names

    def _described(self, workers: WorkerPool) -> list[Backbone]:
        tasks = [Task("convsmith.modules.profiling:describe", (source,)) for source in self._config.backbone]
        try:
            answers = [future.result() for future in list(map(workers.submit, tasks))]
        except TaskError as error:
            raise RunError(f"--backbone: {error}") from None
        for answer in answers:
            if isinstance(answer, InputError):
                raise answer
        return answers

    def _available_defaults(self, own: list[Backbone]) -> list[str]:
        config, wanted = self._config, self._wanted
        needed = bool(wanted and config.architecture) or (config.space in ONLY_BACKBONES and not own)
        patience = None if needed or not config.budget else _SHARE_OF_BUDGET * config.budget
        available = self._downloads.available(patience) if self._downloads else []
        usable = within([backbone.name for backbone in own] + available, config.most_params)
        if (config.space in ONLY_BACKBONES and not usable) or (config.architecture and available != wanted):
            raise InputError("the pretrained weights aren't cached and can't be downloaded, or are over the limit")
        if wanted and not available and not own:
            self._note("No pretrained weights are cached or could be downloaded, so the search goes on without them.")
        elif missing := [name for name in wanted if name not in available]:
            self._note(f"Going on without {', '.join(missing)}, which didn't download in time.")
        return available


def _wanted_defaults(config: Config) -> list[str]:
    if config.architecture:
        names = [layer.name for layer in Architecture.parse(config.architecture) if isinstance(layer, Pretrained)]
        if names and not config.pretrained:
            raise InputError("the architecture has a Pretrained layer, which --no-pretrained forbids")
        return [name for name in names if name in DEFAULTS]
    if not config.pretrained:
        return []
    racing = within(DEFAULTS, config.most_params) if config.space in WITH_BACKBONES else []
    racing = [name for name in racing if config.space != "subnetwork" or DEFAULTS[name].blocks]
    teaching = TEACHERS if config.plan.distil and config.limited else ()
    return [name for name in DEFAULTS if name in racing or name in teaching]


def _check_unchanged(backbone: Backbone) -> None:
    """A frozen trial stores only its head, which means nothing on other weights."""
    weights = backbone.weights
    if weights.revision is None:
        path = os.path.join(weights.source, weights.file)
        try:
            with open(path, "rb") as file:
                same = hashlib.file_digest(file, "sha256").hexdigest() == weights.sha256
        except OSError:
            same = False
        if not same:
            raise InputError(f"{path}: this run's --backbone is gone or has changed. Put it back to go on")
