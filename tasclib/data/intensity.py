"""Reducing samples of more than 8 bits to 8, as a scientific viewer's automatic contrast does."""

import numpy as np

from tasclib.errors import InputError

MAX_8_BIT, MAX_16_BIT = 255, 65_535
TAIL_PERCENT = 0.5  # at most this percentage of the values, at each end, can be outliers


def convert_to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Map the display range to 0..255, the same for every channel. Values beyond it saturate, and NaN is black."""
    low, high = compute_display_range(samples)
    values = samples.astype(np.float64)
    np.clip(values, low, high, out=values)
    values -= low
    values *= MAX_8_BIT / (high - low)
    return np.nan_to_num(values, copy=False).round().astype(np.uint8)


def compute_display_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the values that map to black and white: the minimum and maximum, without outliers such as hot pixels.

    Integers that span over half of 0..65,535 keep that scale. So does a constant image, or 0..1 if it holds floats.
    """
    finite = samples[np.isfinite(samples)]
    if not finite.size:
        raise InputError("every pixel is NaN or infinite")
    inliers = _drop_outliers(finite)
    low, high = float(inliers.min()), float(inliers.max())

    is_integer = np.issubdtype(samples.dtype, np.integer)
    if low == high:
        return 0, MAX_16_BIT if is_integer else 1
    if is_integer and low >= 0 and high <= MAX_16_BIT and high - low > MAX_16_BIT / 2:
        return 0, MAX_16_BIT
    return low, high


def _drop_outliers(values: np.ndarray) -> np.ndarray:
    """Drop the values that lie beyond the central 99% by more than half of its range."""
    low, high = np.percentile(values, [TAIL_PERCENT, 100 - TAIL_PERCENT], method="nearest").astype(np.float64)
    if low == high:  # a small object on a uniform background is not an outlier
        return values
    margin = (high - low) / 2
    return values[(values >= low - margin) & (values <= high + margin)]
