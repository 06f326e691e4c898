"""The pretrained networks that may join a search. All are timm models under Apache-2.0."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

REFERENCE_SIDE = 224
WEIGHTS_FILE = "model.safetensors"
TEACHERS = ("dinov2_small", "dinov2_base")


class Cut(NamedTuple):
    """A backbone kept up to some depth. `macs` is for a square image of the reference side."""

    features: int
    params: int
    macs: int


@dataclass(frozen=True)
class Backbone:
    timm_name: str
    cuts: dict[int, Cut]  # by depth: blocks of a transformer, stages of a CNN
    sides: tuple[int, ...]  # the resolutions worth trying
    params_per_channel: int  # of the first convolution
    smallest_side: int = 32
    patch: int = 0  # transformers only
    larger: str | None = None  # the sibling to move up to when time allows
    rate: float = 1.5e-3  # for fine-tuning; those without batch norm need less
    efficiency: float = 0.7  # the share of a large matrix product's speed that it reaches; depthwise layers reach less

    @property
    def fewest_params(self) -> int:
        return min(cut.params for cut in self.cuts.values())

    @property
    def repository(self) -> str:
        return f"timm/{self.timm_name}"


def _dinov2(size: str, width: int, larger: str | None = None) -> Backbone:
    patch, block = 14, 12 * width**2
    tokens = (REFERENCE_SIDE // patch) ** 2
    embedding = 3 * patch**2 * width
    cuts = {
        depth: Cut(
            2 * width,
            embedding + 5 * width + depth * (block + 15 * width),
            tokens * (embedding + depth * (block + tokens * width)),
        )
        for depth in (6, 9, 12)
    }
    sides = (56, 70, 84, 98, 112, 126, 140, 154, 168, 196, 224)
    return Backbone(f"vit_{size}_patch14_dinov2.lvd142m", cuts, sides, embedding // 3, patch, patch, larger, 5e-5)


_CNN_SIDES = (64, 96, 128, 160, 224)

# In the order in which they are downloaded.
BACKBONES = {
    "dinov2_small": _dinov2("small", 384, larger="dinov2_base"),
    "resnet18": Backbone(
        "resnet18.a1_in1k",
        {3: Cut(256, 2_782_784, 1_402_519_552), 4: Cut(512, 11_176_512, 1_813_561_344)},
        _CNN_SIDES,
        3136,
    ),
    "mobilenetv3": Backbone(
        "mobilenetv3_large_100.ra_in1k",
        {3: Cut(112, 792_488, 152_106_144), 4: Cut(960, 2_971_952, 214_080_960)},
        _CNN_SIDES,
        144,
        efficiency=0.12,
    ),
    "dinov2_base": _dinov2("base", 768),
    "convnext_atto": Backbone(
        "convnext_atto.d2_in1k",
        {2: Cut(160, 1_492_920, 455_159_040), 3: Cut(320, 3_373_880, 547_012_480)},
        _CNN_SIDES,
        640,
        rate=5e-4,
        efficiency=0.25,
    ),
    "inception_v3": Backbone(
        "inception_v3.tv_in1k",
        {3: Cut(768, 8_965_856, 2_419_260_768), 4: Cut(2048, 21_785_568, 2_835_873_120)},
        (107, 139, 171, 235, 299),
        288,
        75,
    ),
}


def within(names: Iterable[str], max_params: int | None) -> list[str]:
    """Those that could be part of a model of this size."""
    return [name for name in names if not max_params or BACKBONES[name].fewest_params < max_params]
