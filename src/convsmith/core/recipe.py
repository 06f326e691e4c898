"""How a network is trained. The papers' recipes and the default are values of this one type."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

Share = Annotated[float, Field(ge=0, le=1)]
SYMMETRIES = ("mirror", "flip", "turn")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Recipe(Settings):
    optimiser: Literal["muon", "adam", "adamw"] = "muon"  # muon trains the filters, and AdamW the rest
    rate: PositiveFloat = 0.12  # the peak learning rate
    head_boost: PositiveFloat = 1.0  # times the rate, for the layers after a pretrained backbone
    betas: tuple[Share, Share] = (0.9, 0.999)  # Adam's decay rates
    adam_epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.05  # an L2 penalty under adam, decoupled otherwise
    schedule: Literal["linear", "constant", "step"] = "linear"  # of the rate: falling to zero, not at all, or by steps
    step_factor: Share = 0.2  # on the rate, at each of those steps
    step_epochs: PositiveFloat = 5.0  # between them
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of the training in which the rate rises
    batch: Annotated[int, Field(ge=2)] = 128  # images a step
    init: Literal["default", "xavier"] = "default"  # torch's own initial weights, or Glorot's
    precision: Literal["auto", "float32"] = "auto"  # auto: bfloat16 where the hardware has it
    label_smoothing: Share = 0.2  # the share of each target that is spread over all classes
    balance: Share = 0.0  # 0 draws images alike, 1 draws classes alike
    unfreeze: Share = 1.0  # the share of a pretrained backbone that is trained
    restarts: NonNegativeInt = 0  # at 0.4 times the rate, when at chance after one epoch

    mirror: bool = False  # left to right
    flip: bool = False  # top to bottom
    turn: bool = False  # swap the axes; with the two above, all quarter turns
    shift: Share = 0.0625  # of the side
    rotate: NonNegativeFloat = 0.0  # degrees
    zoom: Share = 0.0  # a relative change of scale
    contrast: Share = 0.0  # a relative change
    exposure: Share = 0.0  # a relative change of brightness
    colour: Share = 0.0  # a relative change of each channel's optical density, and a mixing of them, as between stains
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of each side that a step sees, at a random place
    noise: NonNegativeFloat = 0.0  # in standard deviations of the pixels
    cutout: Share = 0.0  # of the side
    calm: Share = 0.0  # the last share of the training, in which images are only mirrored and shifted a little

    def calmed(self) -> "Recipe":
        """Distortions blur and hide, so a network that ends on them has never seen images like those it will meet."""
        plain = dict.fromkeys(("rotate", "zoom", "contrast", "noise", "cutout"), 0.0)
        return self.model_copy(update=plain | {"shift": min(self.shift, Recipe().shift)})
