"""Decoding image files to 8-bit RGB."""

import io
import os
import struct
import subprocess
import sys
from importlib.metadata import version

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import make_image
from packaging.version import Version
from PIL import Image, ImageDraw, ImageOps

from tasclib import InputError
from tasclib.data.pixels import open_rgb

GREY = np.linspace(0, 255, 40 * 48).round().reshape(40, 48)
COLOUR = np.dstack([GREY, GREY[::-1] // 2, GREY[:, ::-1]])


def compute_difference(path, expected):
    return np.abs(np.asarray(open_rgb(path), dtype=float) - np.atleast_3d(np.asarray(expected, dtype=float)))


def write_samples(path, samples, **options):
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    else:
        tifffile.imwrite(path, samples, **{"photometric": "rgb" if samples.ndim == 3 else "minisblack"} | options)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "gain", "offset"),
    [
        ("8_in_16.png", np.uint16, 1, 0),
        ("10_in_16.png", np.uint16, 4, 0),
        ("12_in_16.png", np.uint16, 16, 0),
        ("12_in_16.tif", np.uint16, 16, 0),
        ("15_in_16.tif", np.uint16, 128, 0),
        ("centikelvin.png", np.uint16, 3, 29_000),
        ("hounsfield.tif", np.int16, 200, -25_000),
        ("counts.tif", np.int32, 100_000, -5),
        ("unsigned.tif", np.uint32, 2**24, 0),
        ("over_one.tif", np.float32, 1.02 / 255, 0),
        ("kelvin.tif", np.float32, 0.1, 290),
        ("signed.tif", np.float64, 1e-5, -1e-3),
    ],
)
@pytest.mark.parametrize("expected", [GREY, COLOUR], ids=["grey", "colour"])
def test_deep_samples_fill_the_range(tmp_path, name, dtype, gain, offset, expected):
    assert (
        compute_difference(write_samples(tmp_path / name, (expected * gain + offset).astype(dtype)), expected).max()
        == 0
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_full_range_16_bit_keeps_its_tones(tmp_path, name):
    muted = COLOUR * 3 // 4 + 30
    assert compute_difference(write_samples(tmp_path / name, (muted * 257).astype(np.uint16)), muted).max() == 0


@pytest.mark.parametrize(
    "options", [{"compression": "lzw"}, {"byteorder": ">"}, {"bitspersample": 12}, {"planarconfig": "separate"}]
)
def test_tiff_layouts(tmp_path, options):
    if "bitspersample" in options and Version(version("imagecodecs")) < Version("2026.3"):
        pytest.skip("this imagecodecs can't write the test's file")
    samples = (COLOUR * 16).astype(np.uint16)
    samples = np.moveaxis(samples, -1, 0) if "planarconfig" in options else samples
    assert compute_difference(write_samples(tmp_path / "a.tif", samples, **options), COLOUR).max() == 0


def test_deep_tiff_follows_its_tags(tmp_path):
    samples = (GREY * 16).astype(np.uint16)
    rotated = write_samples(tmp_path / "turned.tif", np.rot90(samples), extratags=[(274, "H", 1, 6)])
    assert compute_difference(rotated, GREY).max() == 0
    assert (
        compute_difference(
            write_samples(tmp_path / "negative.tif", samples, photometric="miniswhite"), 255 - GREY
        ).max()
        == 0
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_alpha_does_not_set_the_range(tmp_path, name):
    samples = np.dstack([COLOUR * 16, np.full_like(GREY, 65_535)]).astype(np.uint16)
    assert compute_difference(write_samples(tmp_path / name, samples), COLOUR).max() == 0


@pytest.mark.parametrize(
    ("dtype", "outlier", "expected_value"),
    [
        (np.uint16, 65_535, 255),
        (np.float32, np.nan, 0),
        (np.float32, np.inf, 255),
        (np.float32, -np.inf, 0),
        (np.float32, -3.4e38, 0),
    ],
)
def test_outliers_do_not_set_the_range(tmp_path, dtype, outlier, expected_value):
    samples, expected = (GREY * 16).astype(dtype), GREY.copy()
    samples[20, :5], expected[20, :5] = outlier, expected_value
    assert compute_difference(write_samples(tmp_path / "a.tif", samples), expected).max() == 0


def test_small_object_on_uniform_background_is_not_an_outlier(tmp_path):
    samples = np.full((40, 48), 100, np.uint16)
    samples[3, 3] = 900
    assert compute_difference(write_samples(tmp_path / "a.png", samples), 255 * (samples == 900)).max() == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_and_empty_images(tmp_path):
    for value, expected_value in ((np.uint16(0), 0), (np.uint16(65_535), 255), (np.float32(0.2), 51)):
        assert compute_difference(write_samples(tmp_path / "a.tif", np.full((8, 8), value)), expected_value).max() == 0
    with pytest.raises(InputError, match="every pixel is NaN"):
        open_rgb(write_samples(tmp_path / "a.tif", np.full((8, 8), np.nan, np.float32)))


def draw_disc(fill, clear=(255, 255, 255, 0), outline=None):
    image = Image.new("RGBA", (40, 40), clear)
    ImageDraw.Draw(image).ellipse((8, 8, 32, 32), fill, outline, width=2)
    return image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("fill", "centre", "corner"), [("white", 255, 96), ("black", 0, 255)])
@pytest.mark.parametrize("clear", [(255, 255, 255, 0), (0, 0, 0, 0)])
def test_shapes_on_transparent_background_stay_visible(tmp_path, mode, fill, centre, corner, clear):
    draw_disc(fill, clear).convert(mode).save(tmp_path / "a.png")
    image = open_rgb(tmp_path / "a.png")
    assert (image.getpixel((20, 20)), image.getpixel((0, 0))) == ((centre,) * 3, (corner,) * 3)


@pytest.mark.parametrize("image", [draw_disc("red"), draw_disc("white", outline="black")])
def test_shapes_that_show_on_white_stay_on_white(tmp_path, image):
    image.save(tmp_path / "a.png")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert compute_difference(tmp_path / "a.png", on_white).max() == 0


def pack_exif(*tags):
    """Pack (tag, type, count, four bytes of value) entries into an EXIF block, without validation."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "broken",
    [
        [(282, 2, 3, b"72\0")],
        [(282, 2, 2, b"7\0"), (296, 3, 1, b"\2")],
        [(282, 7, 1, b"H"), (296, 3, 1, b"\2")],
        [(282, 2, 1, b"\0"), (296, 3, 1, b"\2")],
        [(305, 11, 1, b"\0\0\x80?")],
        [(34665, 4, 1, b"\xff\xff\0\0")],
        [(34853, 2, 3, b"no\0")],
        [(306, 2, 200, b"\xff\xff\0\0")],
    ],
)
def test_broken_exif_keeps_a_valid_orientation(tmp_path, suffix, broken):
    has_bad_resolution = suffix == "jpg" and [tag for tag, *_ in broken] == [282, 296]
    if has_bad_resolution and Version(version("pillow")) < Version("13.1"):
        pytest.skip("this Pillow refuses the file")
    path = tmp_path / f"a.{suffix}"
    make_image(0).rotate(90, expand=True).save(path, exif=pack_exif((274, 3, 1, b"\6"), *broken), quality=98)
    assert compute_difference(path, make_image(0)).mean() < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_agree_with_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    make_image(0).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        assert compute_difference(path, ImageOps.exif_transpose(image)).max() == 0


def test_heic_opens(tmp_path):
    encoded = io.BytesIO()
    pillow_heif.from_pillow(make_image(0)).save(encoded, quality=95)
    (tmp_path / "IMG_1.HEIC").write_bytes(encoded.getvalue())
    assert compute_difference(tmp_path / "IMG_1.HEIC", make_image(0)).mean() < 5


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_image(0).save(tmp_path / "a.png")
    assert compute_difference("~/a.png", make_image(0)).max() == 0


def test_image_modes_decode_as_a_viewer_shows_them(tmp_path):
    colour, exif = make_image(0), Image.Exif()
    grey, palette, exif[274] = colour.convert("L"), colour.quantize(), 6
    white, clear = Image.new("RGB", colour.size, "white"), Image.new("RGBA", colour.size)
    cases = {
        "grey.png": (grey, {}, grey),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        "cmyk.tif": (colour.convert("CMYK"), {}, colour),
        "palette.gif": (palette, {}, palette),
        "lossless.webp": (colour, {"lossless": True}, colour),
        "turned.png": (colour.rotate(90, expand=True), {"exif": exif}, colour),
        "clear.png": (clear, {}, white),
        "keyed.png": (Image.new("P", colour.size), {"transparency": 0}, white),
    }
    for name, (image, options, expected) in cases.items():
        image.save(tmp_path / name, **options)
        assert np.array_equal(open_rgb(tmp_path / name), expected.convert("RGB")), name


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_and_oversized_images_give_the_reason(tmp_path):
    make_image(0).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 700)
    (tmp_path / "text.jpg").write_text("no")
    (tmp_path / "huge.ppm").write_bytes(b"P6 13000 13000 255 ")
    (tmp_path / "bomb.ppm").write_bytes(b"P6 90000 90000 255 ")
    Image.new("L", (900, 1)).save(tmp_path / "thin.png")
    cases = {
        "cut.jpg": "damaged",
        "text.jpg": "not an image",
        "huge.ppm": "limit",
        "bomb.ppm": "limit",
        "thin.png": "200:1",
    }
    for name, expected_message in cases.items():
        with pytest.raises(InputError, match=expected_message):
            open_rgb(tmp_path / name)


def test_codecs_are_imported_only_when_needed(tmp_path):
    make_image(0).save(tmp_path / "a.jpg")
    pillow_heif.from_pillow(make_image(0)).save(tmp_path / "heic_named_as.jpg")
    script = (
        "import sys; from tasclib.data.pixels import open_rgb; open_rgb(sys.argv[1]);"
        "print(*{'pandas', 'imagecodecs', 'tifffile', 'pillow_heif'} & sys.modules.keys(), open_rgb(sys.argv[2]).size)"
    )
    command = [sys.executable, "-c", script, tmp_path / "a.jpg", tmp_path / "heic_named_as.jpg"]
    assert subprocess.check_output(command, text=True).strip() == "(48, 40)"
