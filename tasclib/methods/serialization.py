"""A fitted model on disk: one safetensors file, with its description as JSON in the header."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tasclib.config import Config, format_path_setting, method_accepts_parameter
from tasclib.embeddings import precision
from tasclib.embeddings.clip import load_clip
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.embeddings.loading import load_encoder
from tasclib.embeddings.weights import compute_weights_key
from tasclib.errors import InputError
from tasclib.methods import migrations
from tasclib.methods.model import Model
from tasclib.refinement.merging import merge_lora
from tasclib.settings.groups import LOCAL_DIR, PRECOMPUTED
from tasclib.settings.methods import is_method_file
from tasclib.utils.storage import compute_digest, write_bytes, write_json

FORMAT, FILE = 4, "tasc.safetensors"
_METADATA_KEY = "tasclib"


@dataclass(repr=False)
class StoredModel:
    """All that prediction needs."""

    config: Config  # without a task
    weights_key: str  # of the encoder that it was fitted with
    classes: list[Any]  # labels, as the user spelt them
    concepts: list[str]
    info: dict[str, Any]
    state: dict[str, Tensor]
    adapter: dict[str, Tensor]

    @classmethod
    def from_model(cls, model: Model, config: Config, classes: list[Any]) -> StoredModel:
        """Extract what prediction needs. The precision is pinned, so that any machine encodes later images alike."""
        adapter = model.refined.adapter if model.refined else {}
        pinned = config.without_task()
        if config.encoder.model != PRECOMPUTED:
            pinned = pinned.replace_unvalidated(precision=precision.pin_precision(config.encoder))
        weights_key = compute_weights_key(config.encoder)
        return cls(pinned, weights_key, classes, model.concepts, model.info, model.state, adapter)

    @property
    def has_lora(self) -> bool:
        """Whether the encoder's own weights were changed."""
        return self.config.preset != "fast" and bool(self.adapter)

    def encoder(self) -> ImageEncoder:
        """Return the encoder for new images, with any LoRA merged in."""
        return self._encoder

    def get_encoder_key(self) -> tuple[str, str]:
        """Return a value that is equal for two models whose frozen encoders give comparable embeddings."""
        return self.weights_key, self.config.encoder.preprocessing

    def compute_key(self) -> str:
        """Return a digest of the encoder, the method, the classes and the fitted tensors, without the threshold."""
        tensors = sorted((self.state | self.adapter).items())
        arrays = [tensor.detach().cpu().double().numpy() for name, tensor in tensors if name != "threshold"]
        return compute_digest(self.get_encoder_key(), Path(self.config.method).name, self.classes, *arrays)

    @cached_property
    def _encoder(self) -> ImageEncoder:
        settings = self.config.encoder
        return merge_lora(load_clip(settings), self.adapter) if self.has_lora else load_encoder(settings)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the encoder from pickles and copies. It loads again on first use."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}


@dataclass(frozen=True, repr=False)
class Attachment:
    """The caller's own data, which is stored in a model's file. Tensors are named `group/name`."""

    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def get_group(self, group: str) -> dict[str, Tensor]:
        """Return one group's tensors, without the group's prefix."""
        return migrations.select_tensors(self.tensors, group)


def save_model(model: StoredModel, directory: Path, attachment: Attachment | None = None) -> None:
    """Write `model` atomically. LoRA weights are also written to `tasc-lora/`, in peft's format."""
    attachment = attachment or Attachment()
    header = {"format": FORMAT, "config": model.config.to_dict(), "weights": model.weights_key}
    header |= {"classes": model.classes, "concepts": model.concepts, "info": model.info}
    groups = {"state": model.state, "adapter": model.adapter, "attachment": attachment.tensors}
    tensors = {
        f"{group}/{name}": tensor.detach().contiguous().clone()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    metadata = {_METADATA_KEY: json.dumps(header | {"attachment": attachment.metadata})}
    write_bytes(directory / FILE, safetensors.torch.save(tensors, metadata))
    lora_weights = directory / "tasc-lora" / "adapter_model.safetensors"
    lora_settings = directory / "tasc-lora" / "adapter_config.json"
    if model.has_lora:
        from tasclib.refinement.lora import make_lora_config  # peft takes seconds to import

        write_bytes(lora_weights, safetensors.torch.save(model.adapter, {"format": "pt"}))
        write_json(lora_settings, make_lora_config(model.config.rank).to_dict() | {"target_modules": ["q", "v"]})
    else:
        lora_weights.unlink(missing_ok=True)
        lora_settings.unlink(missing_ok=True)


def read_model(directory: Path) -> tuple[StoredModel, Attachment]:
    """Read a saved model without checking its encoder's weights or running its method file."""
    header, tensors = _read_file(directory)
    return _assemble_model(header, tensors, Config.from_dict(header["config"], len(header["classes"])))


def load_model(directory: Path, method: str = "", pretrained: str = "") -> tuple[StoredModel, Attachment]:
    """Read a saved model for prediction.

    Parameters
    ----------
    directory
        Where `save_model` wrote it.
    method
        The path of the model's method file, if it has one. A model file may not choose what code runs.
    pretrained
        The path of the encoder's weights, if they have moved.
    """
    header, tensors = _read_file(directory)
    config = _restore_config(header["config"], len(header["classes"]), method, pretrained)
    if compute_weights_key(config.encoder) != header["weights"]:
        raise InputError(f"The model was fitted with other CLIP weights than {config.encoder.title} now holds")
    return _assemble_model(header, tensors, config)


def _read_file(directory: Path) -> migrations.Contents:
    try:
        with safe_open(directory / FILE, "pt") as file:
            header = json.loads(file.metadata()[_METADATA_KEY])
            if header["format"] not in range(1, FORMAT + 1):
                raise InputError(f"it has model format {header['format']}, and this release reads 1 to {FORMAT}")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return migrations.migrate_model(header, tensors)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Can't load a saved model from {directory}: {error}") from error


def _assemble_model(
    header: dict[str, Any], tensors: dict[str, Tensor], config: Config
) -> tuple[StoredModel, Attachment]:
    state, adapter, attached = (migrations.select_tensors(tensors, name) for name in ("state", "adapter", "attachment"))
    model = StoredModel(
        config, header["weights"], header["classes"], header["concepts"], header["info"], state, adapter
    )
    return model, Attachment(header["attachment"], attached)


def _restore_config(saved_settings: dict[str, Any], class_count: int, method: str, pretrained: str) -> Config:
    settings = dict(saved_settings)
    if pretrained:
        name = "model" if settings["model"].startswith(LOCAL_DIR) else "pretrained"
        settings[name] = format_path_setting(name, pretrained)
    if not is_method_file(settings["method"]):
        if method not in ("", settings["method"]):
            raise InputError(f"This model's method is {settings['method']}, not {method}")
        return Config.from_dict(settings, class_count)
    if not method:
        raise InputError(f"This model's method is the file {settings['method']}. If you trust it, pass it as `method`.")
    settings = {name: value for name, value in settings.items() if method_accepts_parameter(method, name)}
    return Config(**settings | {"method": method}).without_task()
