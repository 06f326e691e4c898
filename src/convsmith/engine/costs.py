"""How long things take on this machine: a first guess from multiply-adds, which each finished trial corrects."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from convsmith.core.architecture import Architecture
from convsmith.core.trial import Trial
from convsmith.core.work import Machine, useful_threads
from convsmith.engine.footprints import Footprints, kind_of
from convsmith.families import FAMILIES

SLOW_TEST_SECONDS = 2.0  # on the CPU; beyond this a card of this machine scores the test split
_FLOAT32_SHARE = 1 / 30  # of a card's peak in half precision
_THREAD_EFFICIENCY = 0.85
_WORTH_QUANTISING = 0.01  # seconds of latency. A quicker model stays in float32, which more runtimes take.
_MEMORY = 0.8  # a measurement's weight against the next one's: a machine's load changes
_SHORTEST_MEASUREMENT = 0.2


@dataclass(frozen=True)
class Costs:
    machine: Machine
    cores: int  # of this machine, which exports and tests
    test_images: int
    footprints: Footprints
    tests_on_card: bool = False
    scored_values: int = 0  # a probability for each class and each validation or test image
    exports: bool = True  # an outer fold's model is only scored, by the workers
    # For each group of trials, the weighted sum of the logs of measured over guessed speed, and the sum of weights.
    _evidence: dict[Hashable, tuple[float, float]] = field(default_factory=lambda: defaultdict(lambda: (0.0, 0.0)))

    def images_per_second(self, trial: Trial, architecture: Architecture) -> float:
        """Each group's correction leans on that of the wider group until it has measurements of its own."""
        correction = 0.0
        for group in _groups(trial, architecture):
            total, weight = self._evidence.get(group, (0.0, 0.0))
            correction = (total + 0.3 * correction) / (weight + 0.3)
        return self._guess(trial, architecture) * math.exp(correction)

    def has_measured(self, trial: Trial, architecture: Architecture) -> bool:
        """A network of this family and backbone."""
        return _groups(trial, architecture)[1] in self._evidence

    def _guess(self, trial: Trial, architecture: Architecture) -> float:
        fidelity = trial.fidelity
        threads = min(fidelity.threads, useful_threads(trial.macs * trial.recipe["batch"], architecture.is_depthwise))
        alone = FAMILIES[trial.family].images_per_second(architecture, trial.macs, self.machine)
        return float(alone * threads**_THREAD_EFFICIENCY / fidelity.sharing / trial.recipe.get("crop", 1) ** 2)

    def learn(self, trial: Trial) -> None:
        result, architecture = trial.result, Architecture.parse(trial.architecture)
        if not result.images_per_second or result.seconds < _SHORTEST_MEASUREMENT:
            return
        speed = result.images_per_second
        if not FAMILIES[trial.family].iterative:  # its figure counts the loading too
            speed *= result.seconds / max(result.seconds - self.loading(trial, architecture), result.seconds / 2)
        for group in _groups(trial, architecture):
            total, weight = self._evidence[group]
            ratio = math.log(speed / self._guess(trial, architecture))
            self._evidence[group] = _MEMORY * total + ratio, _MEMORY * weight + 1

    def loading(self, trial: Trial, architecture: Architecture) -> float:
        """The seconds before its first image."""
        return self.machine.python_slowness * (0.3 + trial.params * 1e-8 if architecture.backbone else 0.05)

    def latency(self, trial: Trial) -> float:
        """With its views, in the form in which it is likely to be delivered."""
        architecture = Architecture.parse(trial.architecture)
        return self.footprints.latency(architecture, self.worth_quantising(architecture), len(trial.test_time_flips))

    def worth_quantising(self, architecture: Architecture) -> bool:
        """With no limit that needs it. Only the CPU can score an int8 file, so a card's time for that must be kept."""
        footprints = self.footprints
        if not footprints.int8_is_quicker(architecture) or footprints.latency(architecture) < _WORTH_QUANTISING:
            return False
        testing = footprints.latency(architecture, int8=True) * self.test_images / self.cores
        return not self.tests_on_card or testing < 5 * SLOW_TEST_SECONDS

    def delivery(self, trial: Trial, architecture: Architecture | None = None) -> float:
        """The seconds that a member adds to export, checking and testing."""
        architecture = architecture or Architecture.parse(trial.architecture)
        if not self.exports:
            speed = self.images_per_second(trial, architecture) * (3 if FAMILIES[trial.family].iterative else 1)
            return self.loading(trial, architecture) + self.test_images * len(trial.test_time_flips) / speed
        tracing = 0.15 + 0.02 * len(list(architecture))
        if layer := architecture.backbone:
            tracing += 0.07 * layer.depth if architecture.is_transformer else 0.7 * layer.share
        views, machine = len(trial.test_time_flips), self.machine
        latency = self.footprints.latency(architecture, views=views)
        testing = latency * self.test_images / self.cores
        if self.tests_on_card and testing > SLOW_TEST_SECONDS:  # in float32, and with a sample checked on the CPU
            on_card = self.test_images * views * trial.macs / (_FLOAT32_SHARE * machine.inference_macs)
            testing = min(testing, SLOW_TEST_SECONDS + self.loading(trial, architecture) + on_card + 4 * latency)
        if trial.int8 or self.worth_quantising(architecture):  # it may yet be refused, so the slower way counts
            own = trial.params * 1.2e-8 if architecture.is_transformer else 0.5 + trial.params * 4e-8
            quantising = 0.9 + machine.python_slowness * own + 6 * latency
            in_int8 = self.footprints.latency(architecture, True, views) * self.test_images / self.cores
            testing = max(testing, quantising + in_int8)
        return machine.python_slowness * (tracing + trial.params * 3e-8) + 6 * latency + testing

    @property
    def closing(self) -> float:
        """The seconds that delivery and the report take whatever the model."""
        return 1.5 + (1.4 + 5e-7 * self.scored_values) * self.machine.python_slowness if self.exports else 0.2


def _groups(trial: Trial, architecture: Architecture) -> list[Hashable]:
    """From the widest to the narrowest."""
    kind = trial.family, kind_of(architecture)
    size = *kind, round(math.log(trial.macs + 1, 4))
    exact = trial.family, trial.architecture
    return [trial.family, kind, size, exact, (*exact, trial.fidelity.threads, trial.fidelity.sharing)]
