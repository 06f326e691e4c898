"""Fetch pretrained weights in the background, and never wait long for them."""

import logging
from collections.abc import Callable, Sequence
from threading import Thread

from convsmith.core.backbones import BACKBONES

_CONTACT_SECONDS = 3


def is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    weights = BACKBONES[name].weights
    return isinstance(try_to_load_from_cache(weights.source, weights.file, revision=weights.revision), str)


class Downloads:
    def __init__(self, names: Sequence[str], note: Callable[[str], None]) -> None:
        self._names, self._note = names, note
        self._contacted = False
        self.missing = [name for name in names if not is_cached(name)]
        self._thread = Thread(target=self._fetch if self.missing else None, daemon=True)
        self._thread.start()

    def _fetch(self) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
        from huggingface_hub.utils.tqdm import disable_progress_bars

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        disable_progress_bars()  # they would break up our own view
        for name in self.missing:
            weights = BACKBONES[name].weights
            try:
                url = hf_hub_url(weights.source, weights.file, revision=weights.revision)
                get_hf_file_metadata(url, timeout=_CONTACT_SECONDS)
                if not self._contacted:
                    self._note(f"Downloading pretrained weights, this once: {', '.join(self.missing)}.")
                self._contacted = True
                hf_hub_download(weights.source, weights.file, revision=weights.revision)
            except Exception:  # whatever kept this one away, the search goes on without it
                if not self._contacted:
                    return

    def available(self, patience: float | None) -> list[str]:
        self._thread.join(_CONTACT_SECONDS if patience is None else min(patience, _CONTACT_SECONDS))
        if self._contacted:
            self._thread.join(patience and max(0, patience - _CONTACT_SECONDS))
        return [name for name in self._names if is_cached(name)]
