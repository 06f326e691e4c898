"""The two ways in which a command fails."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's data or options are wrong. The message names the place and the cause."""


class RunError(RuntimeError):
    """The input was fine, but the run can't go on."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the right one."""
    known = list(choices)
    close = get_close_matches(str(word).lower(), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."
