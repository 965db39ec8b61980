"""Draw a small example data set that needs no download: shapes in two styles."""

import cmath
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from tasclib.utils.storage import atomic_write

SOURCE_SHAPES = ("circle", "square", "triangle", "arrow")
TARGET_SHAPES = ("circle", "square", "triangle", "star", "heart")
_IMAGE_SIZE, _SUPERSAMPLING_FACTOR = 224, 2
_IMAGES_PER_SHAPE, _CURVE_POINT_COUNT = 12, 60
Point = tuple[float, float]


def _make_polygon(vertex_count: int, radii: tuple[float, ...] = (1.0,), rotation: float = 0.0) -> list[Point]:
    """Return vertices at equal angles that cycle through `radii`. `rotation` is a fraction of a full turn."""
    angles = [math.tau * (index / vertex_count + rotation) for index in range(vertex_count)]
    lengths = [radii[index % len(radii)] for index in range(vertex_count)]
    return [(length * math.sin(angle), -length * math.cos(angle)) for length, angle in zip(lengths, angles)]


def _make_heart() -> list[Point]:
    """Return the parametric heart curve, scaled to a radius of one."""
    angles = [math.tau * index / _CURVE_POINT_COUNT for index in range(_CURVE_POINT_COUNT)]
    heights = [13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) - math.cos(4 * t) for t in angles]
    return [(math.sin(t) ** 3, -height / 16) for t, height in zip(angles, heights)]


_OUTLINES = {
    "circle": _make_polygon(_CURVE_POINT_COUNT),
    "square": _make_polygon(4, rotation=1 / 8),
    "triangle": _make_polygon(3),
    "arrow": [(-1, -0.25), (0.2, -0.25), (0.2, -0.7), (1, 0), (0.2, 0.7), (0.2, 0.25), (-1, 0.25)],
    "star": _make_polygon(10, (1.0, 0.4)),
    "heart": _make_heart(),
}


def _draw_shape(shape: str, is_target: bool, rng: random.Random) -> Image.Image:
    """Draw a filled shape: on white for the source, and outlined on a tinted background for the target."""
    size = _IMAGE_SIZE * _SUPERSAMPLING_FACTOR
    background = f"hsl({rng.randrange(360)}, 40%, 88%)" if is_target else "white"
    image = Image.new("RGB", (size, size), background)
    radius, angle = size * rng.uniform(0.25, 0.4), rng.uniform(-0.2, 0.2)
    centre = complex(size * rng.uniform(0.44, 0.56), size * rng.uniform(0.44, 0.56))
    vertices = [centre + radius * complex(*point) * cmath.rect(1, angle) for point in _OUTLINES[shape]]
    colour = f"hsl({rng.randrange(360)}, 65%, 50%)"
    points = [(vertex.real, vertex.imag) for vertex in vertices]
    ImageDraw.Draw(image).polygon(points, colour, outline="black" if is_target else None, width=size // 60)
    return image.reduce(_SUPERSAMPLING_FACTOR)


def draw_example_dataset(directory: Path) -> tuple[Path, Path]:
    """Write a source and a target under `directory`, and return their paths. Existing files are not overwritten.

    The source has one subdirectory per shape. The target lacks one of those shapes, and has two others.
    """
    source, target, rng = directory / "labelled", directory / "new", random.Random(0)
    shapes = {source / shape / f"{index}.png": shape for shape in SOURCE_SHAPES for index in range(_IMAGES_PER_SHAPE)}
    shuffled = rng.sample(TARGET_SHAPES * _IMAGES_PER_SHAPE, len(TARGET_SHAPES) * _IMAGES_PER_SHAPE)
    shapes |= {target / f"{index:02}.png": shape for index, shape in enumerate(shuffled)}
    for path, shape in shapes.items():
        image = _draw_shape(shape, path.parent == target, rng)
        if not path.exists():
            with atomic_write(path) as temporary_path:
                image.save(temporary_path)
    return source, target
