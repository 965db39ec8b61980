"""Notices for the cases in which the method does worse. results/tables/table_shapes.md has the evidence."""

from torch import Tensor

from tasclib.settings.plus import MIN_RELIABILITY

MIN_TARGET_IMAGES, MIN_SOURCE_IMAGES = 50, 5
RARE_UNKNOWN, MOSTLY_UNKNOWN = 0.1, 0.75  # shares of rejected images
SMALL_CLASS_RATIO, LONG_TAIL_FRACTION = 0.35, 0.3  # of the largest class's size; of the classes
WARNINGS = ("unreliable", "few source images", "few target images")  # the other subjects only describe the target


def has_long_tail(sizes: Tensor) -> bool:
    """Test whether many of the classes with nonzero `sizes` [S] are far smaller than the largest."""
    present_sizes = sizes[sizes > 0]
    return len(present_sizes) > 1 and bool(
        (present_sizes < SMALL_CLASS_RATIO * present_sizes.max()).float().mean() >= LONG_TAIL_FRACTION
    )


def collect_notices(
    reliability: float, source_sizes: Tensor, accepted_counts: Tensor, rejected_count: int
) -> dict[str, str]:
    """Return the notices by subject, from each class's distinct source images [S] and accepted target images [S]."""
    image_count = int(accepted_counts.sum()) + rejected_count
    share, small_class_count = rejected_count / image_count, int((source_sizes < MIN_SOURCE_IMAGES).sum())
    notices_by_subject = {}
    if reliability < MIN_RELIABILITY:
        notices_by_subject["unreliable"] = (
            f"Do not trust these answers: their score is estimated at {100 * reliability:.0f} out of 100. "
            "Source images that look more like the target's, or more of them, would help."
        )
    if small_class_count:
        notices_by_subject["few source images"] = (
            f"{small_class_count} of the {len(source_sizes)} source classes have fewer than {MIN_SOURCE_IMAGES} "
            "distinct images. Expect more mistakes in those."
        )
    if image_count < MIN_TARGET_IMAGES:
        notices_by_subject["few target images"] = (
            f"The target has few distinct images ({image_count}). The method learns from the target too, and makes "
            f"more mistakes with under {MIN_TARGET_IMAGES}."
        )
    if share < RARE_UNKNOWN:
        notices_by_subject["rare unknowns"] = (
            f"Only {share:.0%} of the images were rejected. Rare unknown images are easily missed: if you expect "
            "any, look at those with the lowest scores."
        )
    if share > MOSTLY_UNKNOWN:
        notices_by_subject["mostly unknown"] = (
            f"{share:.0%} of the images were rejected. With so few known images to learn from, some known ones "
            "may be among them, and some accepted ones may be unknown."
        )
    if has_long_tail(accepted_counts):
        notices_by_subject["long tail"] = (
            "Some classes got far fewer images than others. Check the small ones: they may be mistakes, or rare "
            "classes whose other images were missed."
        )
    return notices_by_subject
