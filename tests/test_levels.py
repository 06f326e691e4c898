"""An image on any scale of levels reaches a model on the model's scale, or is refused."""

import numpy as np
import pytest
from support import class_folders, labelled, save, write_dicom

from convsmith import InputError, inspect, runtime
from convsmith.core.config import DataOptions
from convsmith.data.preparation import prepare

IMAGES, LABELS = labelled()
SCALES = {
    "8-bit": lambda x: x,
    "12-bit": lambda x: x.astype(np.uint16) * 16,
    "16-bit": lambda x: x.astype(np.uint16) * 257,
    "fractions": lambda x: x / np.float32(255),
    "floats to 255": lambda x: x.astype(np.float32),
    "hounsfield": lambda x: x * np.float32(8) - 1024,
}
# The scale of the training images, and the others that must be converted. The rest must be refused.
CONVERTED = {
    "8-bit": {"16-bit", "fractions", "floats to 255"},
    "12-bit": {"8-bit", "fractions"},
    "16-bit": {"8-bit", "fractions"},
    "fractions": {"8-bit"},
    "floats to 255": {"8-bit", "fractions"},
}


@pytest.mark.parametrize("given", SCALES)
@pytest.mark.parametrize("trained", CONVERTED)
def test_every_scale_against_every_other(tmp_path, trained, given):
    layout = prepare((SCALES[trained](IMAGES), LABELS), DataOptions(), tmp_path).layout
    picture = runtime.load(SCALES[given](IMAGES[0]), None)
    if given == trained or given in CONVERTED[trained]:
        seen = runtime.conformed(picture.pixels, layout, picture.white)
        np.testing.assert_allclose(seen, SCALES[trained](IMAGES[0]), rtol=0.005)
    else:
        with pytest.raises(runtime.Unreadable, match="levels"):
            runtime.conformed(picture.pixels, layout, picture.white)


@pytest.mark.parametrize("given", ["8-bit", "fractions", "16-bit", "floats to 255"])
def test_a_model_of_physical_units_takes_no_other_scale(tmp_path, given):
    layout = prepare((SCALES["hounsfield"](IMAGES), LABELS), DataOptions(), tmp_path).layout
    with pytest.raises(runtime.Unreadable, match="levels"):
        runtime.conformed(runtime.as_pixels(SCALES[given](IMAGES[0])), layout)


def test_a_dicom_file_tells_its_own_scale(tmp_path):
    grey = IMAGES[0, ..., 0]
    picture = runtime.read(write_dicom(tmp_path / "a.dcm", SCALES["12-bit"](grey)))
    seen = runtime.conformed(picture.pixels, runtime.Layout(12, 12, 1), picture.white)
    np.testing.assert_allclose(seen[..., 0], grey, rtol=0.005)


def test_a_few_pixels_past_the_top_change_nothing(tmp_path):
    images = SCALES["fractions"](IMAGES)
    images[3, 0, 0], images[9, 0, 0] = 1.01, 40
    assert prepare((images, LABELS), DataOptions(), tmp_path).layout.white == 1


def test_no_test_image_changes_how_training_images_are_read(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(30):
        save(tmp_path / ("train" if i < 20 else "test") / "ab"[i % 2] / f"{i}.png", IMAGES[i, ..., 0].copy())
    before = inspect(tmp_path)["input"]
    save(tmp_path / "test/a/deep.png", rng.integers(65536, size=(50, 9), dtype=np.uint16))
    class_folders(tmp_path / "test", {"a": 30})
    found = inspect(tmp_path)
    assert found["input"] == before and sum(found["splits"]["test"].values()) == 41


def test_training_images_on_two_scales_are_refused():
    images = [SCALES["12-bit" if i < 50 else "16-bit"](image) for i, image in enumerate(IMAGES)]
    with pytest.raises(InputError, match="two scales of levels: 50 reach"):
        inspect((images, LABELS))


def test_a_dark_16_bit_image_is_refused_though_its_lowest_level_is_not_zero():
    layout = runtime.Layout(2, 2, 1, False, 0, format_version=2, lowest=0, least_peak=30_000, highest=40_000)
    with pytest.raises(runtime.Unreadable, match="from 5 to 90"):
        runtime.conformed(np.array([5, 20, 40, 90], np.uint16).reshape(2, 2, 1), layout)
