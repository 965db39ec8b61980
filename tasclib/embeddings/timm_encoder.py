"""A pretrained timm model as an image encoder. It has no text encoder."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tasclib.embeddings import hub
from tasclib.embeddings.code_digest import compute_embedding_code_digest
from tasclib.embeddings.features import EMBEDDING
from tasclib.embeddings.image_encoder import Forward, ImageEncoder
from tasclib.embeddings.weights import parse_timm_model
from tasclib.errors import InputError
from tasclib.settings.groups import Encoder
from tasclib.utils import runtime

_WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")


class TimmEncoder(ImageEncoder):
    """The pooled features before a timm model's classifier, with the preprocessing of its pretrained weights."""

    code_digest = compute_embedding_code_digest(__name__, __file__)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        if self.precision == "int8":
            raise InputError(f"precision='int8' needs an open_clip ViT. Use precision='auto' for {encoder.model!r}.")
        self.name, self.requested_size = parse_timm_model(self.weights)

    @cached_property
    def timm_model(self) -> Any:
        """The frozen model without its classifier, in float32 on the device."""
        import timm

        published_names = timm.list_pretrained()
        if self.name not in published_names:
            suggestions = get_close_matches(self.name, published_names, n=1)
            hint = f"Did you mean 'timm:{suggestions[0]}'?" if suggestions else "See timm.list_pretrained()."
            raise InputError(f"timm has no pretrained model {self.name!r}. {hint}")
        weights_config: Any = timm.get_pretrained_cfg(self.name)
        options: dict[str, Any] = {}
        if repository := weights_config.hf_hub_id:
            filenames = [weights_config.hf_hub_filename] if weights_config.hf_hub_filename else _WEIGHT_FILENAMES
            path = str(hub.fetch_file(repository, filenames))
            options["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
        if self.requested_size and weights_config.fixed_input_size:
            options["img_size"] = self.requested_size
        self._log_loading()
        try:
            with runtime.fork_seeded_rng(0), torch.no_grad():
                model = timm.create_model(self.name, pretrained=True, num_classes=0, **options).eval()
                if self.requested_size:
                    model(torch.zeros(1, 3, self.requested_size, self.requested_size))
        except Exception as error:  # each architecture and file format raises its own type
            raise InputError(f"Can't load model={self.encoder.model!r}: {error}") from error
        return model.requires_grad_(False).to(self.device)

    @cached_property
    def _data_config(self) -> dict[str, Any]:
        from timm.data import resolve_model_data_config

        overrides = {"input_size": (3, self.requested_size, self.requested_size)} if self.requested_size else {}
        return resolve_model_data_config(self.timm_model) | overrides

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        from timm.data import create_transform

        return create_transform(**self._data_config)

    @property
    def image_size(self) -> int:
        return max(self._data_config["input_size"][1:])

    def preprocess(self, image: Image.Image) -> Tensor:
        return self._transform(image)

    def _load_forward(self) -> Forward:
        model = self.timm_model

        def extract_features(pixels: Tensor) -> dict[str, Tensor]:
            with self.autocast():
                return {EMBEDDING: model(pixels.contiguous(memory_format=torch.channels_last))}

        return extract_features
