"""Users' text on a terminal stays text."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With escape codes and changes of direction spelled out, so that a file's name can't restyle or hide output."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
