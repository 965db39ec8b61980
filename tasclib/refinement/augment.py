"""Image augmentation for LoRA: a deterministic resize, then random operations that draw on torch's global generator."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision import transforms

Transform = Callable[[Image.Image], Image.Image]

FILL_COLOR = (128, 128, 128)
MAX_LEVEL = 10
_OPERATION_COUNT = 2  # per image
_APPLY_PROBABILITY = 0.5


class Augmentation(NamedTuple):
    """The augmentation of one domain. `resize` is deterministic, so its output can be cached."""

    resize: Transform
    randomize: Transform


class Operation(NamedTuple):
    """An image operation with its magnitude range. A signed magnitude is negated with probability 1/2."""

    apply: Callable[[Image.Image, float], Image.Image]
    minimum: float = 0
    maximum: float = 0
    is_signed: bool = False


def _enhance(enhancer: type, image: Image.Image, magnitude: float) -> Image.Image:
    return enhancer(image).enhance(1 + magnitude)


def _apply_affine(
    image: Image.Image, shear_x: float = 0, shear_y: float = 0, shift_x: float = 0, shift_y: float = 0
) -> Image.Image:
    matrix = (1, shear_x, shift_x * image.width, shear_y, 1, shift_y * image.height)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=FILL_COLOR)


STRONG_OPERATIONS = {
    "identity": Operation(lambda image, _: image),
    "auto_contrast": Operation(lambda image, _: ImageOps.autocontrast(image)),
    "equalize": Operation(lambda image, _: ImageOps.equalize(image)),
    "brightness": Operation(partial(_enhance, ImageEnhance.Brightness), 0.1, 1.9, is_signed=True),
    "color": Operation(partial(_enhance, ImageEnhance.Color), 0.1, 1.9, is_signed=True),
    "contrast": Operation(partial(_enhance, ImageEnhance.Contrast), 0.1, 1.9, is_signed=True),
    "sharpness": Operation(partial(_enhance, ImageEnhance.Sharpness), 0.1, 1.9, is_signed=True),
    "rotate": Operation(lambda image, degrees: image.rotate(degrees, fillcolor=FILL_COLOR), -30, 30, is_signed=True),
    "shear_x": Operation(lambda image, slope: _apply_affine(image, shear_x=slope), 0, 0.3, is_signed=True),
    "shear_y": Operation(lambda image, slope: _apply_affine(image, shear_y=slope), 0, 0.3, is_signed=True),
    "translate_x": Operation(lambda image, shift: _apply_affine(image, shift_x=shift), -0.3, 0.3, is_signed=True),
    "translate_y": Operation(lambda image, shift: _apply_affine(image, shift_y=shift), -0.3, 0.3, is_signed=True),
    "posterize": Operation(lambda image, bits: ImageOps.posterize(image, int(bits)), 4, 8),
    "solarize": Operation(lambda image, threshold: ImageOps.solarize(image, threshold), 0, 256),  # type: ignore[arg-type]
}


def sample_strong_operations() -> list[tuple[str, float]]:
    """Draw the operations to apply to one image, as (key of `STRONG_OPERATIONS`, magnitude) pairs.

    Two are drawn with replacement. Each is applied with probability 1/2, at a level from 1 to `MAX_LEVEL` that maps
    linearly to its range.
    """
    names, selected = list(STRONG_OPERATIONS), []
    for name_draw, apply_draw, level_draw, sign_draw in torch.rand(_OPERATION_COUNT, 4).tolist():
        if apply_draw < _APPLY_PROBABILITY:
            name = names[int(name_draw * len(names))]
            operation, level = STRONG_OPERATIONS[name], 1 + int(level_draw * MAX_LEVEL)
            magnitude = operation.minimum + (operation.maximum - operation.minimum) * level / MAX_LEVEL
            selected.append((name, -magnitude if operation.is_signed and sign_draw < 1 / 2 else magnitude))
    return selected


def apply_strong_operations(image: Image.Image) -> Image.Image:
    """Apply one draw of `sample_strong_operations` to an RGB image."""
    for name, magnitude in sample_strong_operations():
        image = STRONG_OPERATIONS[name].apply(image, magnitude)
    return image


def build_source_augmentation(image_size: int, strength: str) -> Augmentation:
    """Build the source augmentation: resize to a square 8/7 as large, flip, crop, then two random operations.

    Parameters
    ----------
    image_size : the side of the encoder's input, in pixels.
    strength : "strong" for the authors' bilinear resize and operations, "mild" for a bicubic resize and
        torchvision's `RandAugment`.
    """
    interpolation, operations = {
        "mild": (transforms.InterpolationMode.BICUBIC, transforms.RandAugment(num_ops=_OPERATION_COUNT)),
        "strong": (transforms.InterpolationMode.BILINEAR, apply_strong_operations),
    }[strength]
    resized_size = image_size * 256 // 224
    return Augmentation(
        transforms.Resize((resized_size, resized_size), interpolation),
        transforms.Compose([transforms.RandomHorizontalFlip(), transforms.RandomCrop(image_size), operations]),
    )


def build_target_augmentation(image_size: int) -> Augmentation:
    """Build the target augmentation: resize the short side to `image_size` pixels, crop, flip."""
    return Augmentation(
        transforms.Resize(image_size, transforms.InterpolationMode.BICUBIC),
        transforms.Compose([transforms.RandomCrop(image_size), transforms.RandomHorizontalFlip()]),
    )
