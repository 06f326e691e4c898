"""Runs and models of every released format open whole. Each archive holds one, with what its release showed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import labelled

import convsmith


def only_keys_of(earlier, now):
    """A later release may show more, but nothing less and nothing else."""
    if isinstance(earlier, dict):
        return {key: only_keys_of(value, now[key]) for key, value in earlier.items()}
    if isinstance(earlier, list):
        return [only_keys_of(*pair) for pair in zip(earlier, now, strict=True)]
    return now


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/*.zip")), ids=lambda path: path.stem)
def test_a_stored_run_shows_predicts_reports_and_goes_on(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected, run = json.loads((tmp_path / "expected.json").read_text()), convsmith.load(tmp_path / "run")
    assert only_keys_of(expected["shown"], run.show()) == expected["shown"]
    images, labels = labelled(2, seed=1, size=(8, 8))
    np.testing.assert_allclose(run.predict_proba(images), expected["probabilities"], atol=1e-5)
    np.testing.assert_allclose(
        run.module()(torch.tensor(images).float()).detach(), run.predict_proba(images), atol=1e-4
    )
    assert expected["shown"]["best"]["architecture"] in run.report().read_text("utf-8")
    extended = convsmith.resume(run.folder, trials=1, progress=False)
    trials, earlier = extended.show()["trials"], expected["shown"]["trials"]
    assert only_keys_of(earlier, trials[: len(earlier)]) == earlier and len(trials) > len(earlier)
    assert extended.predict(images) == list(map(str, labels))


def test_a_run_of_format_1_keeps_its_own_splits(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.zip", tmp_path)
    before = (tmp_path / "run/data/index.json").read_bytes()
    convsmith.resume(tmp_path / "run", trials=1, progress=False).export(1, tmp_path / "model", progress=False)
    with np.load(tmp_path / "run/predictions.npz") as saved:
        assert saved["rows"].tolist() == np.flatnonzero(np.array(json.loads(before)["splits"]) == 2).tolist()
    assert (tmp_path / "run/data/index.json").read_bytes() == before
    assert convsmith.load(tmp_path / "model")._runtime.layout.format_version == 1
