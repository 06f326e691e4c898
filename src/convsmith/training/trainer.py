"""The one training loop: search and finish, CPU and GPU, the papers' recipes and the default."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Subnetwork
from convsmith.core.recipe import Recipe
from convsmith.core.work import Assignment, TrainingData
from convsmith.modules.backbone import Inheriting
from convsmith.modules.basic import Whitening
from convsmith.modules.network import Network, to_bytes
from convsmith.tasks import task_of
from convsmith.training import fusing
from convsmith.training.augment import augment
from convsmith.training.carrying import carry
from convsmith.training.distilling import DistillationHead
from convsmith.training.hardware import autocast, device, hardware, number_type
from convsmith.training.images import images_of
from convsmith.training.inheriting import network_for
from convsmith.training.losses import LOSSES
from convsmith.training.optimisers import Optimiser
from convsmith.training.probe import start_head
from convsmith.training.sampling import batches
from convsmith.training.scoring import logits_of
from convsmith.training.threads import ThreadCount

REFIT_FROM = 0.8  # the progress at which validation images join the training ones
_CURVE_POINTS = 20
_SCORING_COST = 0.35  # of an image, against training on it
_RESTART_RATE = 0.4
_CARRIED_RATE = 1 / 3  # the full rate would undo what was carried over


class DivergedError(ArithmeticError):
    pass


@dataclass
class Progress:
    """All of a training's state that isn't a tensor."""

    step: int = 0
    share: float = 0.0  # of the schedule
    seconds: float = 0.0
    untimed_steps: int = 0
    restarts: int = 0
    curve: list[tuple[float, float]] = field(default_factory=list)
    best_score: float = -1.0
    best_epoch: int = 0
    cut_short: bool = False
    views_dropped: bool = False


class Trainer:
    def __init__(self, data: TrainingData, job: Assignment, train: np.ndarray, val: np.ndarray) -> None:
        self.data, self.job, self.train, self.val = data, job, train, val
        self.recipe, self.fidelity = Recipe(**job.trial.recipe), job.trial.fidelity
        architecture = Architecture.parse(job.trial.architecture)
        healed = isinstance(architecture.backbone, Subnetwork)  # its layers avoid what is slow
        if hardware().trains_depthwise_in_float32 and architecture.is_depthwise and not healed:
            self.recipe = self.recipe.model_copy(update={"precision": "float32"})
        if not architecture.takes_any_size or job.teacher:
            self.recipe = self.recipe.model_copy(update={"crop": 1.0})
        self.batch = max(2, min(self.recipe.batch, len(train)))
        self.steps = max(self.fidelity.least_steps, math.ceil(self.fidelity.epochs * len(train) / self.batch))
        self.progress = Progress()
        self.val_logits: np.ndarray | None = None  # from before the validation images were trained on
        self._best_weights: dict[str, Tensor] = {}
        self.task = task_of(data.problem, job.metric)
        self._truth = torch.from_numpy(self.task.for_loss(data.truth)).to(device())
        self._grid = (volume.rows, volume.columns) if (volume := architecture.volume) else None
        self._loss_sum = torch.zeros((), device=device())
        self._noted_at = 0  # the step up to which the loss is in the curve
        self._begin()
        if job.checkpoint:
            self._restore(load(job.checkpoint))

    def _begin(self) -> None:
        torch.manual_seed(self.job.seed + self.progress.restarts)
        architecture = Architecture.parse(self.job.trial.architecture)
        network = self.network = network_for(architecture, self.data)
        self._distillation = None
        if teacher := self.job.teacher:
            settings = self.fidelity.live_images, self.recipe.precision
            self._distillation = DistillationHead(network, architecture, self.data, teacher, *settings)
        trained = nn.ModuleList(filter(None, (network, self._distillation)))
        trained.to(device(), non_blocking=hardware().copies_safely, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.images = images_of(self.data, network.shape)
        for module in network.modules():
            if isinstance(module, Inheriting):
                module.unfreeze(self.recipe.unfreeze)
            elif isinstance(module, Whitening):
                sample = self.train[: max(8, 2**17 // network.shape.area)]
                module.fit(self.images[torch.from_numpy(sample)])
            elif self.recipe.init == "xavier" and isinstance(module, nn.Conv2d | nn.Linear):
                xavier(module)
        if self.job.weights and self.job.donor:
            donor = Network(Architecture.parse(self.job.donor), self.data.problem)
            donor.load_state_dict(load(self.job.weights))
            carry(network, donor)
        elif self.job.weights and not self.progress.restarts:
            network.load_state_dict(load(self.job.weights))
        elif isinstance(architecture.layers[-2:][0], Subnetwork) and not self.job.checkpoint:
            start_head(network, self.data, self.task, self.train, self.recipe)
        self._optimiser = Optimiser(trained.train(), self.recipe)

    def _stepper(self, calm: bool) -> Callable[[Tensor], None]:
        step = hardware().accelerated(partial(self._step, self.recipe.calmed() if calm else self.recipe))
        if not self.images.streams_to_card:
            return step
        return lambda batch: step(
            batch.to(device(), non_blocking=hardware().copies_safely), self.images.levels(batch[0].numpy())
        )

    def _step(self, augmentation: Recipe, batch: Tensor, levels: Tensor | None = None) -> None:
        indices, phases = batch
        images = self.images[indices] if levels is None else self.images.prepared(levels)
        images = augment(images, phases, augmentation, self.images.extremes, self._grid)
        with autocast(self.recipe.precision):
            logits = self._classify(images).float()
            distilled = self._distillation(indices, images) if self._distillation else None
        loss = LOSSES[self.task.loss](logits, self._truth[indices], self.recipe.label_smoothing).mean()
        (loss if distilled is None else loss + distilled).backward()
        self._optimiser.step()
        self._loss_sum += loss.detach()

    def _classify(self, images: Tensor) -> Tensor:
        if hardware().fuses_layers and not self._distillation:  # which reads a layer's output through a hook
            return fusing.classify(self.network, images, number_type(self.recipe.precision))
        return self.network.classify(images)

    def _batches(self) -> Iterator[Tensor]:
        indices = self.train
        if self.val_logits is not None:  # twice, since they have less time left to be learned
            held_out = np.flatnonzero(self.data.folds == 0)
            indices = np.concatenate([self.train, held_out, held_out])
        where = "cpu" if self.images.streams_to_card else device()
        return batches(
            indices, self.data.labels, self.batch, self.recipe.balance, self.job.seed, self.progress.step, where
        )

    def run(self, seconds: float | None, pause_after: float) -> bool:
        """Train until the steps or the seconds are used up. False if it paused first."""
        now, began, start = self.progress, time.monotonic(), replace(self.progress)
        stepper, stream, self._noted_at = lru_cache(maxsize=1)(self._stepper), self._batches(), now.step
        self._loss_sum.zero_()
        settled = now.step + hardware().start_up_steps
        threads, before = ThreadCount(), began
        while now.share < 1:
            if now.step == settled > start.step:  # the schedule's clock starts here, and so does the speed's
                hardware().synchronise()
                lost = time.monotonic() - began
                now.seconds, now.untimed_steps = start.seconds, now.untimed_steps + now.step - start.step
                began, start, seconds = began + lost, replace(now), seconds and max(seconds - lost, 1e-3)
            self._optimiser.scale_rate(self._rate_factor())
            stepper(now.share > 1 - self.recipe.calm)(next(stream))
            now.step += 1
            if now.step % 16 == 0 or now.step == self.steps:  # or the clock would run ahead of the card
                hardware().synchronise()
            self._advance(start, spent := time.monotonic() - began, seconds if now.step > settled else None)
            if seconds is not None:  # without a budget, nothing may depend on the clock
                threads.note(began + spent - before)
                before = began + spent
            epoch = self._epoch_just_ended()
            if self._should_stop(epoch):
                break
            if epoch == 1 and self._worth_restarting():
                self.progress = Progress(restarts=now.restarts + 1, seconds=now.seconds)
                self._begin()
                return self.run(seconds and seconds - spent, pause_after - spent)
            if self.fidelity.refit and self.val_logits is None and now.share >= REFIT_FROM:
                self.val_logits = self.score_validation()
                self._keep_weights()
                stream = self._batches()
            if spent > pause_after and now.share < 0.95:
                return False
        self._end()
        return True

    def _advance(self, start: Progress, spent: float, seconds: float | None) -> None:
        """The schedule follows the steps or the clock, whichever is further on. `start` is where this stretch began."""
        now, by_clock = self.progress, 0.0
        now.seconds, steps = start.seconds + spent, now.step - start.step
        if seconds is not None:
            scoring = spent / steps * self._scoring_steps() * (steps > 3)
            by_clock = start.share + (1 - start.share) * spent / max(seconds - scoring, seconds / 2, 1e-3)
        now.share = max(now.share, now.step / self.steps, min(by_clock, now.step / self.fidelity.least_steps))

    def _epoch_just_ended(self) -> int:
        """Its number from 1, or 0 in the middle of one."""
        before, after = (step * self.batch // len(self.train) for step in (self.progress.step - 1, self.progress.step))
        return after if after > before else 0

    def _should_stop(self, ended_epoch: int) -> bool:
        """Notes the loss when it is due."""
        now, patient = self.progress, bool(ended_epoch and self.fidelity.patience)
        if now.share * _CURVE_POINTS >= len(now.curve) + 1 or patient:
            self._note_loss()
            now.cut_short = self._hopeless()
        return now.cut_short or (patient and self._out_of_patience(ended_epoch))

    def _end(self) -> None:
        now = self.progress
        # A rate that falls to zero ends properly whenever time does. Any other was promised its epochs.
        now.cut_short |= self.recipe.schedule != "linear" and now.step < self.steps and not self.fidelity.patience
        if self._best_weights and self.val_logits is None and self._validation_score() < now.best_score:
            self.network.load_state_dict(self._best_weights)

    def _rate_factor(self) -> float:
        recipe, share = self.recipe, self.progress.share
        factor = _RESTART_RATE**self.progress.restarts * (_CARRIED_RATE if self.job.donor else 1)
        if share < recipe.warmup:
            return factor * max(share / recipe.warmup, 0.05)
        if recipe.schedule == "step":
            return factor * recipe.step_factor ** (
                self.progress.step * self.batch / len(self.train) // recipe.step_epochs
            )
        return factor * ((1 - share) / (1 - recipe.warmup) if recipe.schedule == "linear" else 1.0)

    def _scoring_steps(self) -> float:
        """The scoring that is still to come, in training steps."""
        images = (self.val_logits is None) * len(self.val) * len(self.job.trial.test_time_flips)
        return _SCORING_COST * images / self.batch / self.recipe.crop**2

    def _note_loss(self) -> None:
        loss, self._noted_at = self._loss_sum.item() / (self.progress.step - self._noted_at), self.progress.step
        self._loss_sum.zero_()
        if not math.isfinite(loss):
            raise DivergedError(f"the loss is {loss} after {self.progress.step} steps")
        self.progress.curve.append((round(self.progress.step * self.batch / len(self.train), 3), round(loss, 4)))
        if self.job.progress_path:
            with suppress(OSError):  # another node has no such folder
                Path(self.job.progress_path).write_text(json.dumps(self.progress.curve[-1]))

    def _hopeless(self) -> bool:
        """Halfway, is the loss still that of a network that ignores the images?"""
        now = self.progress
        if not (self.fidelity.stop_hopeless and 0.5 <= now.share < 0.7 and now.step >= 30):
            return False
        guessing = self.task.guessing_loss(
            self.data.truth[self.train], self.recipe.balance, self.recipe.label_smoothing
        )
        return bool(min(loss for _, loss in now.curve[-3:]) > 0.998 * guessing)

    def score_validation(self) -> np.ndarray:
        """With the mirrored views, if they earn their latency."""
        job = self.job
        views = [
            logits_of(self.network, self.images, self.val, self.recipe.precision, [view], pass_share=job.pass_share)
            for view in job.trial.test_time_flips
        ]
        logits: np.ndarray = np.mean(views, 0)
        if not np.isfinite(logits).all():
            raise DivergedError("its outputs aren't finite")
        if len(views) > 1:
            earned = self.task.views_earn_their_latency(views[0], logits, self.data.truth[self.val], job.trial)
            self.progress.views_dropped = not earned
        return views[0] if self.progress.views_dropped else logits

    def _validation_score(self) -> float:
        return self.task.score(self.score_validation(), self.data.truth[self.val])

    def _worth_restarting(self) -> bool:
        """If it is still at chance."""
        if self.progress.restarts >= self.recipe.restarts or self.progress.share >= 0.5:
            return False
        return not self.task.has_learned(self.score_validation(), self.data.truth[self.val])

    def _out_of_patience(self, epoch: int) -> bool:
        now = self.progress
        if self.val_logits is not None:
            return False
        if (score := self._validation_score()) > now.best_score:
            now.best_score, now.best_epoch = score, epoch
            self._keep_weights()
        return epoch - now.best_epoch >= self.fidelity.patience

    def _keep_weights(self) -> None:
        self._best_weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    def unrefitted(self) -> bytes | None:
        """The weights that `val_logits` are of."""
        return to_bytes(self._best_weights) if self.val_logits is not None and self._best_weights else None

    def checkpoint(self) -> bytes:
        parts = {"network": self.network.state_dict(), "optimiser": self._optimiser.state(), "best": self._best_weights}
        parts["pupil"] = self._distillation.state_dict() if self._distillation else {}
        tensors = {f"{part}:{name}": tensor for part, named in parts.items() for name, tensor in named.items()}
        tensors["progress:"] = torch.tensor(list(json.dumps(asdict(self.progress)).encode()), dtype=torch.uint8)
        tensors["random:"] = torch.get_rng_state()
        if self.val_logits is not None:
            tensors["logits:"] = torch.from_numpy(self.val_logits)
        return to_bytes(tensors)

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

        self.network.load_state_dict(part("network:"))
        if self._distillation:
            self._distillation.load_state_dict(part("pupil:"))
        self._optimiser.restore(part("optimiser:"))
        self._best_weights = part("best:")
        self.progress = Progress(**json.loads(bytes(tensors["progress:"].tolist())))
        self.val_logits = tensors["logits:"].numpy() if "logits:" in tensors else None
        torch.manual_seed(self.job.seed + self.progress.step)  # for a card, whose state isn't kept
        torch.set_rng_state(tensors["random:"])


def xavier(module: nn.Conv2d | nn.Linear) -> None:
    nn.init.xavier_uniform_(module.weight)
    if module.bias is not None:
        nn.init.zeros_(module.bias)
