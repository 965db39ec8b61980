"""Which file suffixes denote images, and which of those can be decoded."""

import re

# Formats that Pillow decodes. Its other suffixes denote data or video (.h5, .grib, .bufr, .mpg), or are listed below.
STANDARD_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".bmp", ".dib", ".webp", ".tif", ".tiff"),
    *(".avif", ".avifs", ".heic", ".heics", ".heif", ".heifs", ".hif", ".mpo"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tga", ".pcx", ".dcx", ".qoi", ".sgi", ".ras", ".dds", ".fits", ".xbm", ".xpm"),
)
# Pillow decodes these too, but they are often icons, editors' files or other data that accompany the images.
AUXILIARY_SUFFIXES = (
    *(".ico", ".icns", ".cur", ".psd", ".pfm", ".pcd", ".pxr", ".blp", ".ftc", ".ftu", ".fli", ".flc"),
    *(".fit", ".gbr", ".im", ".iim", ".msp", ".bw", ".rgb", ".rgba", ".icb", ".vda", ".vst"),
)
_CAMERA_RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".orf", ".raf", ".rw2", ".rwl"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".dcr", ".mrw", ".mef", ".gpr", ".raw"),
)
# Format names by suffix. Many raw files are TIFF containers, of which Pillow would decode only the thumbnail.
UNSUPPORTED_FORMATS = {
    **dict.fromkeys(_CAMERA_RAW_SUFFIXES, "camera raw"),
    **dict.fromkeys((".dcm", ".dicom", ".nii", ".nii.gz", ".nrrd", ".mha"), "medical imaging"),
    **dict.fromkeys((".svs", ".ndpi", ".mrxs", ".czi", ".nd2", ".lif", ".lsm", ".dm3", ".dm4"), "microscopy"),
    **dict.fromkeys((".svg", ".svgz", ".eps", ".ps", ".ai", ".wmf", ".emf"), "vector graphics"),
    **dict.fromkeys((".exr", ".hdr"), "high dynamic range"),
    **dict.fromkeys((".xcf", ".kra", ".psb"), "image editor"),
    **dict.fromkeys((".jxl", ".jxr", ".wdp", ".jls", ".bpg", ".pam"), "uncommon raster"),
}
IMAGE_SUFFIXES = (*STANDARD_SUFFIXES, *AUXILIARY_SUFFIXES, *UNSUPPORTED_FORMATS)
SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"


def is_image(name: str) -> bool:
    """Return whether `name` has the suffix of any image format, decodable or not."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_standard_image(name: str) -> bool:
    """Return whether `name` has one of `STANDARD_SUFFIXES`. Benchmarks contain only these files."""
    return name.lower().endswith(STANDARD_SUFFIXES)
