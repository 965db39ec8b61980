"""Decoding an image file to RGB, as a viewer would show it.

tifffile, imagecodecs and pillow_heif are imported only for the files that need them, to keep start-up fast.
"""

from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageFilter

from tasclib.data.image_formats import UNSUPPORTED_FORMATS
from tasclib.data.intensity import MAX_8_BIT, convert_to_8_bits
from tasclib.errors import InputError

MAX_PIXELS = 150_000_000
MAX_ASPECT = 200
NEAR_WHITE = 224  # a colour with every channel at least this bright is invisible on white
MAX_WHITE_OUTLINE = 1 / 3  # a shape with more of its outline near white is composited on grey
GRAY_BACKGROUND = (96, 96, 96)  # dark enough to show white, and light enough to show black

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_AUXILIARY_PAGE = 0b101  # the NewSubfileType bits of reduced images and masks
_HEIF_SIGNATURE = b"ftyp"  # at offset 4; AVIF has it too
_MULTI_PAGE_SUFFIXES = (
    *(".tif", ".tiff", ".dcx", ".gif", ".png", ".apng", ".webp", ".fli", ".flc"),
    *(".avif", ".avifs", ".heic", ".heics", ".heif", ".heifs", ".hif"),
)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_rgb(path: str | Path, side: int = 224) -> Image.Image:
    """Decode the first page of a file to an upright, opaque, 8-bit RGB image, or raise InputError with the reason.

    Parameters
    ----------
    path
        The image file.
    side
        The encoder's input size. A large JPEG is decoded at a reduced size, no less than three times `side`.
    """
    for suffix, format_name in UNSUPPORTED_FORMATS.items():
        if str(path).lower().endswith(suffix):
            raise InputError(f"unsupported {format_name} format ({suffix}); convert it to JPEG, PNG or TIFF")
    try:
        file = Path(path).expanduser()
        deep_tiff = _decode_deep_tiff(file) if _is_tiff(file) else None
        image, orientation = deep_tiff or _decode_with_pillow(file, side)
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
        return _remove_transparency(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError("not an image that Pillow can read") from error
    except Exception as error:  # decoders raise many types on damaged files
        raise InputError(getattr(error, "strerror", None) or f"damaged image: {error}") from error


def find_decoding_error(path: str) -> str | None:
    """Return the reason why `open_rgb` refuses the file, or None if it decodes."""
    try:
        open_rgb(path, side=1)
    except InputError as error:
        return str(error)
    return None


def has_several_pages(path: str) -> bool:
    """Return whether the file has pages or frames that `open_rgb` does not read. Thumbnails and masks do not count."""
    if not path.lower().endswith(_MULTI_PAGE_SUFFIXES):
        return False
    try:
        if _is_tiff(Path(path)):
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                return any(not page.aspage().subfiletype & _TIFF_AUXILIARY_PAGE for page in islice(tiff.pages, 1, None))
        with _open_image(Path(path)) as image:
            return getattr(image, "is_animated", False)
    except Exception:  # `open_rgb` reports damaged files
        return False


def _read_signature(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(8)


def _is_tiff(file: Path) -> bool:
    return _read_signature(file).startswith(_TIFF_SIGNATURES)


@cache
def _register_heif_opener() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _open_image(file: Path) -> ImageFile.ImageFile:
    if _read_signature(file).endswith(_HEIF_SIGNATURE):
        _register_heif_opener()
    return Image.open(file)


def _decode_with_pillow(file: Path, side: int) -> tuple[Image.Image, int]:
    """Return the 8-bit image and its EXIF orientation."""
    with _open_image(file) as image:
        _check_size(*image.size)
        image.draft(None, (3 * side, 3 * side))
        is_deep_png = image.format == "PNG" and ";16" in str(image.tile[0].args)
        image.load()
        orientation = _read_orientation(image)
        if is_deep_png:  # Pillow keeps only the high byte of 16-bit colour
            import imagecodecs

            samples = np.atleast_3d(imagecodecs.png_decode(file.read_bytes()))
            return _convert_samples(samples, has_alpha=samples.shape[2] in (2, 4)), orientation
        if image.mode.startswith(("I", "F")):
            return _convert_samples(np.atleast_3d(np.asarray(image)), has_alpha=False), orientation
        return image.copy(), orientation


def _decode_deep_tiff(file: Path) -> tuple[Image.Image, int] | None:
    """Decode a grey or RGB TIFF of over 8 bits, which Pillow supports only in part. Return None for other TIFFs."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    channel_counts: dict[int, int] = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.dtype is None or page.dtype.itemsize == 1 or page.photometric not in channel_counts:
            return None
        _check_size(page.imagewidth, page.imagelength)
        samples = page.asarray()
        samples = np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else np.atleast_3d(samples)
        has_alpha = bool(page.extrasamples) and page.extrasamples[0] in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        channel_count = channel_counts[page.photometric] + has_alpha
        inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
        return _convert_samples(samples[..., :channel_count], has_alpha, inverted), orientation


def _convert_samples(samples: np.ndarray, has_alpha: bool, inverted: bool = False) -> Image.Image:
    """Convert samples [height, width, channels] of over 8 bits to an 8-bit image."""
    colour = convert_to_8_bits(samples[..., :-1] if has_alpha else samples)
    if inverted:
        colour = MAX_8_BIT - colour
    image = Image.fromarray(colour[..., 0] if colour.shape[2] == 1 else colour)
    if has_alpha:
        alpha = samples[..., -1]
        opacity = alpha / (alpha.max() or 1)  # alpha may have as few bits as the colours
        image.putalpha(Image.fromarray((MAX_8_BIT * opacity).round().astype(np.uint8)))
    return image


def _read_orientation(image: Image.Image) -> int:
    """Read only the orientation tag. `ImageOps.exif_transpose` rewrites all tags, and fails on a malformed one."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are valid even if the metadata is not
        return 1


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(f"{width}x{height} is over the limit of {MAX_ASPECT}:1 between the sides")


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Convert to RGB, compositing on white, or on grey if white would hide the shape."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = GRAY_BACKGROUND if _has_white_outline(image) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image.convert("RGB")


def _has_white_outline(image: Image.Image) -> bool:
    """Return whether an RGBA image is near white along much of the edge where its opacity falls."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (MAX_8_BIT, MAX_8_BIT):
        return False
    edge_strength = np.asarray(alpha) - np.asarray(alpha.filter(ImageFilter.MinFilter(3)))
    on_edge = edge_strength > 0
    weights = edge_strength[on_edge]
    is_white = np.asarray(image)[on_edge][:, :3].min(axis=1) >= NEAR_WHITE
    return bool(weights[is_white].sum() > MAX_WHITE_OUTLINE * weights.sum())
