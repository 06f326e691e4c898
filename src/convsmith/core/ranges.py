"""A span of numbers to search."""

import math
from dataclasses import dataclass
from functools import cached_property

from convsmith.core.errors import InputError

GRID_POINTS = 7


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, spread evenly or by ratio (`log`), and whole if `integer`."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise InputError(f"{self}: low must be below high, and both finite")
        if self.log and self.low <= 0:
            raise InputError(f"{self}: a log range must lie above 0")
        if self.integer and (self.low % 1 or self.high % 1):
            raise InputError(f"{self}: an integer range must have whole ends")

    def at(self, position: float) -> float:
        """The value at a position from 0 to 1."""
        low, high = self._scaled(self.low), self._scaled(self.high)
        value = low + position * (high - low)
        value = min(max(math.exp(value) if self.log else value, self.low), self.high)
        return round(value) if self.integer else float(value)

    def position(self, value: float) -> float:
        low, high = self._scaled(self.low), self._scaled(self.high)
        return (self._scaled(value) - low) / (high - low)

    @cached_property
    def grid(self) -> tuple[float, ...]:
        """The values seen by strategies that choose from a list."""
        return tuple(dict.fromkeys(self.at(i / (GRID_POINTS - 1)) for i in range(GRID_POINTS)))

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.log else value
