"""Describe the effect of a user's action on a model's predictions."""

import pandas as pd

from tasclib.errors import format_truncated_list


def describe_label_changes(before: pd.DataFrame, after: pd.DataFrame) -> str:
    """Return a sentence that counts the images whose label differs between two results of `target_predictions`."""
    previous_labels = dict(zip(before.path, before.label))
    is_changed = [previous_labels.get(path, label) != label for path, label in zip(after.path, after.label)]
    counts = after.label[is_changed].value_counts()
    if counts.empty:
        return "No image changed label."
    destinations = format_truncated_list(f"{count:,} to {label}" for label, count in counts.items())
    return f"{counts.sum():,} image{'s' if counts.sum() > 1 else ''} changed label: {destinations}."
