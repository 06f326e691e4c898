"""The names by which folders, tables and cells say that they are a split."""

import re
from collections.abc import Iterable
from functools import lru_cache

from convsmith.data.listing import Entry, words_of

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_EVALUATION = "eval"  # validation beside a test split, and otherwise the test split
_SPLITS |= {"trn": "train", "trainval": "train", "vld": "val", "tst": "test"}
_SPLITS |= dict.fromkeys(("entrainement", "entraînement", "entrenamiento", "treino", "treinamento"), "train")
_SPLITS |= dict.fromkeys(("prueba", "teste"), "test") | dict.fromkeys(("validacion", "validierung"), "val")
_SPLITS |= dict.fromkeys(("eval", "evaluation", "holdout", "heldout", "held", "hold"), _EVALUATION)


@lru_cache(maxsize=4096)
def split_in(name: str) -> str:
    """As in `train`, `seg_train`, `Training Set`, `trainset` or `test1`. Empty if it names none."""
    found = {
        _SPLITS.get(re.sub(r"(?<=.)(dataset|sets?|data|daten|images|imgs|s)$", "", word)) for word in words_of(name)
    }
    return next((split for split in ("train", "test", "val", _EVALUATION) if split in found), "")


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """The split of each name, which may depend on the others."""
    found = {name: split_in(name) for name in names}
    evaluation = "val" if "test" in found.values() else "test"
    return {name: evaluation if split == _EVALUATION else split for name, split in found.items()}


def with_splits_from_paths(entries: list[Entry]) -> list[Entry]:
    """If nearly every path passes through a split folder, as in `cat/train/1.png`, those are the splits."""
    folders = [
        next((name for name in reversed(e.id.split("/")[:-1]) if split_in(name) and name != e.label), "")
        for e in entries
    ]
    splits = splits_of(set(folders))
    kinds = set(splits.values()) - {""}
    if any(entry.split for entry in entries) or "train" not in kinds or len(kinds) < 2:
        return entries
    # Folders that each hold one class of their own are the classes.
    by_folder = {(folder, entry.label) for folder, entry in zip(folders, entries, strict=True)}
    if folders.count("") > 0.1 * len(entries) or len(by_folder) == len(splits) == len({e.label for e in entries}):
        return entries
    return [entry._replace(split=splits[folder]) for entry, folder in zip(entries, folders, strict=True)]
