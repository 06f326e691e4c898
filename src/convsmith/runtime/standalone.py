"""The source of `model.py`: this package as one file, so that training and deployment can't disagree."""

import ast
from importlib.resources import files

_MODULES = (
    "quota",
    "pixels",
    "medical",
    "tiff",
    "files",
    "levels",
    "volume_files",
    "mosaic",
    "loading",
    "decision",
    "familiar",
    "heat",
    "model",
)  # each after those that it uses
_HEAD = '''"""Predict with an exported convsmith model: `python model.py IMAGE...`, or `Model(folder)` from Python.

With `--flags`, a third column says `unsure` or `unfamiliar`.
`python model.py --time` measures its latency on this machine.

Needs numpy, pillow and onnxruntime. A file that needs another library, such as DICOM, names it.
convsmith reads its training images with this same code.
"""

from __future__ import annotations
'''


def source() -> str:
    imports: dict[str, None] = {}
    bodies = []
    for name in _MODULES:
        text = (files("convsmith.runtime") / f"{name}.py").read_text("utf-8")
        own = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        outside = (node for node in own if not getattr(node, "module", "").startswith(("convsmith", "__future__")))
        imports |= dict.fromkeys(map(ast.unparse, outside))
        bodies.append("\n".join(text.splitlines()[own[-1].end_lineno :]).strip())
    return "\n\n\n".join([_HEAD + "\n" + "\n".join(sorted(imports)), *bodies]) + "\n"
