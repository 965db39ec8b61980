"""Refuse the scikit-learn tools that would treat the target as labels."""

from types import FrameType

from tasclib.errors import InputError


def check_caller(frame: FrameType) -> None:
    """Raise `InputError` if `frame`, which calls `fit`, is a meta-estimator's, except a Pipeline with no other step.

    They pass the target as `y`, so they split it with the source or leave it untransformed. The arrays do not reveal
    that, so the caller is inspected.
    """
    if not frame.f_globals.get("__name__", "").startswith("sklearn."):
        return
    steps = getattr(frame.f_locals.get("self"), "steps", None)
    if steps is None or any(step not in (None, "passthrough") for _, step in steps[:-1]):
        raise InputError(
            "TASC.fit takes a source and a target, not X and y, so it can't run in a Pipeline with other steps, "
            "a search or cross-validation. Call fit on unmodified inputs, and compare models with score."
        )
