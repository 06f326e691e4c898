"""How long things take on this machine, estimated from their multiply-adds."""

from dataclasses import dataclass, field

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import Conv
from convsmith.core.trial import Trial
from convsmith.core.work import Machine

_THREAD_EFFICIENCY = 0.85
_LAYER_MACS = 1e5  # the fixed cost of a layer for each image, as multiply-adds
_LAYER_SECONDS = 4e-6  # the same in ONNX Runtime
_VALUE_SECONDS = 5e-9


def speed_up(threads: int) -> float:
    return float(threads**_THREAD_EFFICIENCY)


@dataclass(frozen=True)
class Costs:
    machine: Machine
    cores: int  # of this machine, which exports and tests
    test_images: int
    image_values: int  # each is scaled and resized, whatever the network
    latency_factors: dict[str, float] = field(default_factory=dict)  # measured over estimated, by kind of network

    def images_per_second(self, architecture: Architecture, macs: int, frozen: bool) -> float:
        """Trained on, or if frozen turned into features, by one thread."""
        if backbone := architecture.backbone:
            return BACKBONES[backbone.name].efficiency * self.machine.inference_macs / macs / (1 if frozen else 4)
        return self.machine.training_macs / (macs + _LAYER_MACS * len(list(architecture)))

    @staticmethod
    def kind_of(architecture: Architecture) -> str:
        """Networks of one kind run at a like share of the machine's speed."""
        return architecture.backbone.name if architecture.backbone else ""

    def latency(self, architecture: Architecture, macs: int, views: int = 1) -> float:
        """Seconds for one image on one thread, once exported."""
        layers = 60 if architecture.backbone else 5 + sum(isinstance(layer, Conv) for layer in architecture)
        arithmetic = views * macs / (0.75 * self.machine.export_macs)
        seconds = arithmetic + layers * _LAYER_SECONDS + self.image_values * _VALUE_SECONDS
        return self.latency_factors.get(self.kind_of(architecture), 1.0) * seconds

    def correct_latency(self, architecture: Architecture, macs: int, measured: float) -> None:
        kind = self.kind_of(architecture)
        self.latency_factors[kind] = self.latency_factors.get(kind, 1.0) * measured / self.latency(architecture, macs)

    def delivery(self, trial: Trial) -> float:
        """The seconds that a member adds to export, checking and testing."""
        architecture = Architecture.parse(trial.architecture)
        tracing = 1.8 if architecture.backbone else 0.25 + 0.015 * len(list(architecture))
        latency = self.latency(architecture, trial.macs, len(trial.test_time_flips))
        return self.machine.python_slowness * (tracing + trial.params * 6.5e-8) + latency * (
            6 + self.test_images / self.cores
        )

    @property
    def closing(self) -> float:
        """The seconds that delivery and the report take whatever the model."""
        return 2.5 * self.machine.python_slowness
