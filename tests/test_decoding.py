import struct
import sys
import zlib

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import save, scene, write_dicom

import convsmith
from convsmith import runtime
from convsmith.runtime import Layout, Patch, Unreadable

RNG = np.random.default_rng(0)
COLOUR = scene(RNG, (24, 40))
GREY = COLOUR[..., 0].copy()
DEEP = RNG.integers(300, 4000, (24, 40, 5)).astype(np.uint16)


def pixels(path):
    return runtime.read(path).pixels


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_the_format_comes_from_the_content(tmp_path, kind):
    np.testing.assert_array_equal(pixels(save(tmp_path / "a.JPG", COLOUR, format=kind, lossless=True)), COLOUR)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.gif"), ("P", "a.png"), ("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("RGBA", "a.png"), ("YCbCr", "a.jpg")],
)
def test_every_colour_mode_shows_the_same_picture(tmp_path, mode, name):
    image = Image.fromarray(COLOUR)
    path = (
        save(tmp_path / name, image.quantize() if mode == "P" else image.convert(mode), quality=98, subsampling=0)
        if name == "a.jpg"
        else save(tmp_path / name, image.quantize() if mode == "P" else image.convert(mode))
    )
    assert np.abs(pixels(path) - COLOUR.astype(int)).mean() < 6


def test_one_bit_images_are_black_and_white(tmp_path):
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(pixels(save(tmp_path / name, GREY > 128))[..., 0], 255 * (GREY > 128))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_in_every_format(tmp_path, orientation):
    stored = {
        1: lambda a: a,
        2: np.fliplr,
        3: lambda a: np.rot90(a, 2),
        4: np.flipud,
        5: lambda a: a.swapaxes(0, 1),
        6: np.rot90,
        7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
        8: lambda a: np.rot90(a, -1),
    }[orientation]
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("a.png", "a.tif"):
        picture = runtime.read(save(tmp_path / name, stored(GREY), exif=exif))
        np.testing.assert_array_equal(picture.pixels[..., 0], GREY)
        assert picture.size == GREY.shape
    tifffile.imwrite(
        tmp_path / "deep.tif", stored(DEEP[..., :3]), photometric="rgb", extratags=[(274, "H", 1, orientation)]
    )
    np.testing.assert_array_equal(pixels(tmp_path / "deep.tif"), DEEP[..., :3])


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink, ground):
    drawn = GREY > 128
    colour = np.where(drawn[..., None], ink, COLOUR)  # what lies under the transparent part must not show
    seen = pixels(save(tmp_path / "a.png", np.dstack([colour, 255 * drawn]).astype(np.uint8)))
    np.testing.assert_array_equal(seen[..., 1], np.where(drawn, ink, ground))


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (DEEP[..., 0], {}),
        (DEEP[..., 0], {"byteorder": ">"}),
        (DEEP[..., 0].astype(np.int16) - 2000, {}),
        (DEEP[..., 0].astype(np.uint32) * 4096, {}),
        (DEEP[..., 0].astype(np.float32) / 7, {}),
        (DEEP[..., 0].astype(np.float64) - 0.5, {}),
        (DEEP[..., :3], {"photometric": "rgb", "compression": "lzw"}),
        (DEEP[..., :4], {"photometric": "rgb"}),
        (DEEP, {}),
        (DEEP, {"photometric": "minisblack", "planarconfig": "contig"}),
        ((DEEP[..., :2] // 16).astype(np.uint8), {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_tiff_keeps_its_levels_and_channels(tmp_path, array, options):
    tifffile.imwrite(tmp_path / "a.tif", array, **options)
    np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), array.reshape(24, 40, -1))


@pytest.mark.parametrize("options", [{"imagej": True}, {"photometric": "minisblack", "planarconfig": "separate"}])
def test_tiff_with_a_plane_for_each_channel(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(DEEP, 2, 0), **options)
    np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), DEEP)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_png_keeps_its_levels(tmp_path, channels):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., :channels].squeeze().copy()))
    np.testing.assert_array_equal(pixels(tmp_path / "a.png"), DEEP[..., :channels])


def test_dicom_means_the_same_however_it_is_stored(tmp_path):
    levels = DEEP[..., 0]
    units = levels.astype(np.int16) - 2048
    rescaled = {"RescaleSlope": 1, "RescaleIntercept": -2048}
    files = [
        write_dicom(tmp_path / "signed", units),
        write_dicom(tmp_path / "signed inverted", -1 - units, "MONOCHROME1"),
        write_dicom(tmp_path / "rescaled", levels, **rescaled),
        write_dicom(tmp_path / "inverted", 4095 - levels, "MONOCHROME1", **rescaled),
        write_dicom(tmp_path / "sloped", 2 * levels, bits=16, RescaleSlope=0.5, RescaleIntercept=-2048),
    ]
    for file in files:
        np.testing.assert_array_equal(pixels(file)[..., 0], units, file.name)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_flat_nifti_is_an_image(tmp_path, name):
    nibabel.save(nibabel.Nifti1Image(DEEP[..., :1].astype(np.float32), np.eye(4)), tmp_path / name)
    np.testing.assert_array_equal(pixels(tmp_path / name), DEEP[..., :1])


def test_a_volume_is_refused_and_never_cut_to_a_slice(tmp_path):
    slices = np.moveaxis(DEEP, 2, 0).copy()
    nibabel.save(nibabel.Nifti1Image(DEEP, np.eye(4)), tmp_path / "a.nii.gz")
    tifffile.imwrite(tmp_path / "b.tif", slices, imagej=True, metadata={"axes": "ZYX"})
    write_dicom(tmp_path / "c.dcm", slices)
    for name in ("d.tif", "e.gif"):
        save(tmp_path / name, GREY, save_all=True, append_images=[Image.fromarray(255 - GREY)])
    for file in tmp_path.iterdir():
        with pytest.raises(Unreadable, match="volume"):
            runtime.read(file)


def test_damaged_files_are_unreadable_with_a_reason(tmp_path):
    jpeg, png = (save(tmp_path / name, scene(RNG)).read_bytes() for name in ("a.jpg", "a.png"))
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + png[24:29]
    vast = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for content, reason in (
        (b"", "empty"),
        (b"<html>", "known format"),
        (jpeg[:-900], "damaged"),
        (png[:-900], "damaged"),
        (vast, "limit"),
    ):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(Unreadable, match=reason):
            runtime.load(tmp_path / "bad", (8, 8))


def test_a_missing_extra_is_named_with_its_install_command(tmp_path, monkeypatch):
    for label in "ab":
        write_dicom(tmp_path / label / "scan.dcm", DEEP[..., 0])
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(convsmith.InputError, match=r"scan\.dcm.*pip install.*medical"):
        convsmith.inspect(tmp_path)


def test_resizing_crops_nothing_away():
    strip = np.zeros((8, 400, 1), np.uint16)
    strip[:, -40:] = 3000
    assert runtime.resized(strip, 10, 10)[0, :, 0].tolist() == pytest.approx([0] * 9 + [3000], abs=450)


def test_files_stack_as_channels_around_a_point(tmp_path):
    paths = tuple(str(save(tmp_path / f"{k}.png", DEEP[..., k].copy())) for k in range(2))
    np.testing.assert_array_equal(runtime.load(Patch(paths, (30, 10)), (6, 6), crop=6).pixels, DEEP[7:13, 27:33, :2])
    assert runtime.load(Patch(paths, (0, 0)), (6, 6), crop=6).pixels.shape == (6, 6, 2)
    with pytest.raises(Unreadable, match="outside"):
        runtime.load(Patch(paths, (10, 30)), (6, 6), crop=6)


def test_other_bit_depths_are_brought_to_the_models_scale():
    eight, sixteen = Layout(24, 40, 3), Layout(24, 40, 3, eight_bit=False, white=65535)
    np.testing.assert_allclose(runtime.conformed(COLOUR.astype(np.uint16) * 257, eight), COLOUR, atol=1e-3)
    np.testing.assert_allclose(runtime.conformed(COLOUR / np.float32(255), eight), COLOUR, atol=1e-3)
    np.testing.assert_allclose(runtime.conformed(COLOUR, sixteen), COLOUR * 257.0)
    with pytest.raises(Unreadable, match="8-bit"):
        runtime.conformed(DEEP[..., :3].astype(np.float32), eight)


def test_missing_values_in_a_float_image_become_its_background():
    assert runtime.as_pixels(np.array([[np.nan, 2.0], [5.0, np.inf]])).ravel().tolist() == [2, 2, 5, 5]


def test_dicom_is_inverted_after_its_modality_table(tmp_path):
    from pydicom import Dataset

    table, levels = Dataset(), (np.arange(4096) ** 2 // 4096).astype("<u2")
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "OW", levels.tobytes())
    path = write_dicom(tmp_path / "a", DEEP[..., 0].copy(), "MONOCHROME1", ModalityLUTSequence=[table])
    np.testing.assert_array_equal(pixels(path)[..., 0], 65535 - levels[DEEP[..., 0]])


@pytest.mark.parametrize(
    ("meaning", "padding"), [("MONOCHROME2", -2000), ("MONOCHROME2", 2047), ("MONOCHROME1", -2048)]
)
def test_dicom_padding_is_as_dark_as_the_darkest_pixel(tmp_path, meaning, padding):
    from pydicom import dcmread

    units = DEEP[..., 0].astype(np.int16) // 4 - 1000
    stored = np.where(np.arange(40) < 5, padding, units if meaning == "MONOCHROME2" else -1 - units).astype(np.int16)
    data = dcmread(write_dicom(tmp_path / "a", stored, meaning))
    data.add_new("PixelPaddingValue", "SS", padding)
    data.save_as(tmp_path / "a")
    np.testing.assert_array_equal(
        pixels(tmp_path / "a")[..., 0], np.where(np.arange(40) < 5, units[:, 5:].min(), units)
    )


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        ("70", lambda a: imagecodecs.jpeg8_encode(a, lossless=True, predictor=1, bitspersample=12)),
        ("80", imagecodecs.jpegls_encode),
        ("90", lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True, bitspersample=12)),
    ],
)
def test_compressed_dicom(tmp_path, syntax, encode):
    from pydicom import dcmread, encaps

    data = dcmread(write_dicom(tmp_path / "a", levels := DEEP[..., 0].copy()))
    data.PixelData = encaps.encapsulate([bytes(encode(levels))])
    data["PixelData"].VR, data["PixelData"].is_undefined_length = "OB", True
    data.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.4." + syntax
    data.save_as(tmp_path / "a")
    np.testing.assert_array_equal(pixels(tmp_path / "a")[..., 0], levels)


@pytest.mark.parametrize("axes", [[[0, -1], [1, 1], [2, 1]], [[1, 1], [0, -1], [2, 1]], [[2, -1], [1, -1], [0, 1]]])
def test_nifti_is_turned_to_ras_except_for_a_model_of_format_1(tmp_path, axes):
    image = nibabel.Nifti1Image(DEEP[..., :1].copy(), np.eye(4)).as_reoriented(axes)
    nibabel.save(image, tmp_path / "a.nii")
    np.testing.assert_array_equal(pixels(tmp_path / "a.nii"), DEEP[..., :1])
    former = runtime.load(tmp_path / "a.nii", None, format_version=1).pixels
    np.testing.assert_array_equal(former.squeeze(), np.asarray(image.dataobj).squeeze())


def test_tiff_with_a_measured_fourth_channel_keeps_it(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", bands := (DEEP[..., :4] // 16).astype(np.uint8), photometric="rgb")
    np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), bands)


@pytest.mark.parametrize("preview_first", [False, True])
@pytest.mark.parametrize("mode", ["P", "RGB", "CMYK", "1"])
def test_tiff_with_a_preview(tmp_path, mode, preview_first):
    image = Image.fromarray(COLOUR).convert(mode)
    first, second = [image, image.resize((10, 6))][:: -1 if preview_first else 1]
    path = save(tmp_path / "a.tif", first, save_all=True, append_images=[second])
    np.testing.assert_array_equal(pixels(path).squeeze(), image.convert("L" if mode == "1" else "RGB"))


def test_tiffs_that_pillow_lacks(tmp_path):
    inks = np.dstack([255 - COLOUR, 0 * GREY]).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "cmyk.tif", inks, photometric="separated")
    np.testing.assert_array_equal(pixels(tmp_path / "cmyk.tif"), COLOUR.astype(np.uint16) * 257)
    colours = RNG.integers(256, size=(3, 256), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "palette.tif", GREY, colormap=colours * 257, compression="zstd")
    np.testing.assert_array_equal(pixels(tmp_path / "palette.tif"), colours.T[GREY])
    tifffile.imwrite(tmp_path / "webp.tif", COLOUR, compression="webp", compressionargs={"lossless": True})
    np.testing.assert_array_equal(pixels(tmp_path / "webp.tif"), COLOUR)


def test_heic_is_read_upright_or_its_remedy_is_named(tmp_path, monkeypatch):
    import pillow_heif

    exif = Image.Exif()
    exif[274] = 6
    pillow_heif.from_pillow(Image.fromarray(np.rot90(COLOUR))).save(
        tmp_path / "a.heic", quality=-1, chroma=444, exif=exif.tobytes()
    )
    assert np.abs(pixels(tmp_path / "a.heic") - COLOUR.astype(int)).mean() < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(runtime.MissingExtra, match="pip install pillow-heif"):
        pixels(tmp_path / "a.heic")
