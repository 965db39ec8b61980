"""Convert saved models of earlier formats to the current one. Their predictions do not change."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasclib.methods.tasc_plus import migration
from tasclib.settings import format_1
from tasclib.settings.fields import get_fields
from tasclib.settings.groups import TaskSettings
from tasclib.utils.storage import compute_digest

Tensors = dict[str, Tensor]
Contents = tuple[dict[str, Any], Tensors]  # a file's header and tensors


def select_tensors(tensors: Mapping[str, Tensor], group: str) -> Tensors:
    """Return the tensors that are named `group/...`, without that prefix."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def migrate_model(header: dict[str, Any], tensors: Tensors) -> Contents:
    """Apply each migration from the header's format on."""
    for migrate in (_migrate_format_1, _migrate_format_2, _migrate_format_3)[header["format"] - 1 :]:
        header, tensors = migrate(header, tensors)
    return header, tensors


def _add_prefix(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{group}/{name}": tensor for name, tensor in tensors.items()}


def _migrate_format_1(header: dict[str, Any], tensors: Tensors) -> Contents:
    settings, _ = format_1.migrate_settings(header["config"])
    settings = {name: value for name, value in settings.items() if name not in get_fields(TaskSettings)}
    state = select_tensors(tensors, "state")
    if settings["method"] == "tasc":
        state["threshold"] = state["mixture"][-1]
    if settings["method"] == "tasc_plus":
        state = migration.migrate_format_1_state(state)
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith("state/")}
    return header | {"config": settings}, others | _add_prefix("state", state)


def _migrate_format_2(header: dict[str, Any], tensors: Tensors) -> Contents:
    """Pin `precision="auto"`, which never meant int8."""
    if header["config"]["precision"] == "auto":
        header = header | {"config": header["config"] | {"precision": "float"}}
    return header, tensors


def _migrate_format_3(header: dict[str, Any], tensors: Tensors) -> Contents:
    """Convert `extra` to the estimator's attachment, with one log of steps.

    Format 3 has no content keys, so a digest of an image's fingerprint replaces its key.
    """
    extra, base = header["extra"], header["extra"].get("base", "")
    metadata = {name: extra[name] for name in ("params", "width", "unreadable", "summary") if name in extra}
    examples = extra.get("source_files", [])
    paths = {"names": [path for path, _ in examples], "base": base}
    metadata["examples"] = {"paths": paths, "labels": [label for _, label in examples], "indices": []}
    migrated = {name: tensor for name, tensor in tensors.items() if not name.startswith("tensors/")}

    steps = []
    if extra.get("threshold_was_set"):
        steps.append({"kind": "threshold", "threshold": float(tensors["state/threshold"])})
    if "steps" in extra:
        target, target_keys = _add_keys(select_tensors(tensors, "tensors/target"))
        corrected, corrected_keys = _add_keys(select_tensors(tensors, "tensors/corrected"))
        if steps:
            migrated["state/threshold"] = _recover_threshold(tensors["state/threshold"], target)
        steps += _convert_steps(header, target_keys, corrected_keys, tensors.get("state/threshold"))
        metadata["target"] = {"names": extra["target_files"], "base": base, "copy_indices": []}
        migrated |= _add_prefix("attachment/target", target)
        if extra["steps"]:
            joined = {name: torch.cat([corrected[name], target[name]]) for name in target}
            migrated |= _add_prefix("attachment/log", joined)
    ids = [compute_digest(index, step) for index, step in enumerate(steps)]
    metadata["steps"] = [step | {"id": step_id, "action_id": step_id} for step, step_id in zip(steps, ids)]
    return header | {"attachment": metadata}, migrated


def _add_keys(outputs: Tensors) -> tuple[Tensors, list[str]]:
    """Return cached predictions with the fields of format 4, and their keys."""
    fingerprints = outputs.pop("fingerprint")
    keys = [compute_digest(row) for row in fingerprints.numpy()]
    key_bytes = torch.tensor(np.frombuffer(bytes.fromhex("".join(keys)), np.uint8)).view(-1, 16)
    return outputs | {"features": fingerprints, "key_bytes": key_bytes}, keys


def _recover_threshold(threshold: Tensor, target: Tensors) -> Tensor:
    """Return a threshold that rejects what the fit rejected. Format 3 overwrote the fitted one with `threshold`."""
    scores, rejected = target["score"], target["rejected"]
    if rejected.any():
        threshold = threshold.maximum(scores[rejected].max().nextafter(torch.tensor(torch.inf)))
    return threshold if rejected.all() else threshold.minimum(scores[~rejected].min())


def _convert_steps(
    header: dict[str, Any], target_keys: list[str], corrected_keys: list[str], threshold: Any
) -> list[dict[str, Any]]:
    """Replace the class indices and row indices in format 3's steps by labels and keys."""
    old_steps, keys = header["extra"]["steps"], iter(corrected_keys)
    labels = [*header["classes"], *(label for step in old_steps for label in step["new_classes"]), None]
    steps = []
    for old in old_steps:
        if old["concept"] < 0:
            step = {"kind": "correct", "names": old["images"], "base": header["extra"]["base"]}
            step |= {"keys": [next(keys) for _ in old["images"]], "labels": [labels[index] for index in old["labels"]]}
        else:
            step = {"kind": "accept", "concept": header["concepts"][old["concept"]], "prior_concept": old["concept"]}
            step |= {"keys": [target_keys[index] for index in old["members"]], "labels": [labels[old["accepted_as"]]]}
            step["threshold"] = float(threshold)
        steps.append(step)
    return steps
