"""An open_clip checkpoint as an encoder of images and prompts. Weights load on first use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tasclib.embeddings import int8, siglip
from tasclib.embeddings.code_digest import compute_embedding_code_digest
from tasclib.embeddings.features import EMBEDDING, PATCH_MEAN
from tasclib.embeddings.image_encoder import Forward, ImageEncoder, reuse_loaded_encoder
from tasclib.embeddings.packing import Packed, pack_tokens
from tasclib.embeddings.siglip import SiglipImageTower, SiglipTextTower
from tasclib.embeddings.templates import fill_template
from tasclib.embeddings.tokenization import WordTokenizer
from tasclib.embeddings.towers import ImageTower, TextTower
from tasclib.errors import InputError
from tasclib.settings.groups import Encoder

_CPU_ACTIVATION_COUNT, _GPU_ACTIVATION_COUNT = 2**20, 2**25  # tokens times width, in a batch of prompts
_PACKED_TOKENS_PER_PROMPT = 4  # on average


class Clip(ImageEncoder):
    """An image encoder and a text encoder with a common embedding space.

    open_clip is imported only when needed, because that takes seconds. Images for the estimator's default encoder
    never need it.
    """

    code_digest = compute_embedding_code_digest(__name__, __file__)

    @cached_property
    def open_clip_model(self) -> Any:
        """open_clip's model, in float32 on the CPU."""
        from tasclib.embeddings.checkpoints import load_model

        self._log_loading()
        return load_model(self.encoder)

    @cached_property
    def tokenizer(self) -> Any:
        """open_clip's function from prompts to padded token ids [N, L]."""
        from tasclib.embeddings.checkpoints import load_tokenizer

        return load_tokenizer(self.encoder)

    @cached_property
    def preprocessing(self) -> Any:
        """The input size, mean, standard deviation and resize mode that the model was trained with."""
        from open_clip.transform import PreprocessCfg

        return PreprocessCfg(**self.open_clip_model.visual.preprocess_cfg)

    @cached_property
    def image_size(self) -> int:
        if self.weights == siglip.DEFAULT_WEIGHTS:
            return siglip.DEFAULT_IMAGE_SIZE
        size = self.preprocessing.size
        return size if isinstance(size, int) else max(size)

    def preprocess(self, image: Image.Image) -> Tensor:
        if self.weights == siglip.DEFAULT_WEIGHTS:
            return siglip.preprocess_default_image(image)
        return self._transform(image)

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        from open_clip.transform import image_transform_v2

        return image_transform_v2(self.preprocessing, is_train=False)

    @cached_property
    def image_tower(self) -> ImageTower | SiglipImageTower | None:
        """The optimized copy of the image encoder, or None if there is none for this architecture."""
        tower: ImageTower | SiglipImageTower | None = None
        if self.weights == siglip.DEFAULT_WEIGHTS:
            self._log_loading()
            tower = siglip.load_default_image_tower()
        elif ImageTower.supports_model(self.open_clip_model):
            tower = ImageTower(self.open_clip_model)
        elif SiglipImageTower.supports_model(self.open_clip_model):
            tower = SiglipImageTower.from_model(self.open_clip_model)
        if self.precision != "int8":
            return tower and tower.move_to_device(self.device, self.dtype)
        if tower is None or not int8.supports_tower(tower):
            raise InputError(f"precision='int8' needs a plain ViT, which model={self.encoder.model!r} is not")
        return int8.quantise_tower(tower.move_to_device(self.device, self.dtype)).to(self.device)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return (EMBEDDING, PATCH_MEAN) if self.image_tower else (EMBEDDING,)

    def _load_forward(self) -> Forward:
        if self.image_tower:
            return self.image_tower.extract_features
        model = self.open_clip_model.to(self.device)

        def extract_features(pixels: Tensor) -> dict[str, Tensor]:
            with self.autocast():
                return {EMBEDDING: model.encode_image(pixels)}

        return extract_features

    @cached_property
    def packs_prompts(self) -> bool:
        """Whether the text encoder is CLIP's causal one, in which prompts can share their prefixes."""
        return TextTower.supports_model(self.open_clip_model) and type(self.tokenizer).__name__ == "SimpleTokenizer"

    @cached_property
    def text_tower(self) -> TextTower | SiglipTextTower | None:
        """The optimized copy of the text encoder, or None if there is none for this architecture."""
        if self.packs_prompts:
            return TextTower(self.open_clip_model).move_to_device(self.device, self.dtype)
        if SiglipTextTower.supports_model(self.open_clip_model):
            return SiglipTextTower(self.open_clip_model).move_to_device(self.device, self.dtype)
        return None

    @cached_property
    def prompt_batch_size(self) -> int:
        """The number of prompts in a batch, from the text encoder's width and the tokens that each prompt takes."""
        text_model = getattr(self.open_clip_model, "text", self.open_clip_model)
        embedding = next(module for module in text_model.modules() if isinstance(module, torch.nn.Embedding))
        token_count = _PACKED_TOKENS_PER_PROMPT if self.packs_prompts else self.tokenizer.context_length
        activation_count = _CPU_ACTIVATION_COUNT if self.device.type == "cpu" else _GPU_ACTIVATION_COUNT
        return max(1, activation_count // (token_count * embedding.embedding_dim))

    @cached_property
    def word_tokenizer(self) -> WordTokenizer:
        """The tokenizer for the causal text tower. It requires `packs_prompts`."""
        return WordTokenizer(self.tokenizer)

    def pack(self, prompts: Sequence[str]) -> Packed:
        """Tokenize and pack prompts for the causal text tower."""
        return pack_tokens(*self.word_tokenizer.tokenize_prompts(prompts))

    def encode_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return unit embeddings [N, D] on the CPU. Adjacent prompts with a common prefix are fastest."""
        return self.encode_ensembles(["{}"], prompts)

    @torch.no_grad()
    def encode_ensembles(self, templates: Sequence[str], names: Sequence[str]) -> Tensor:
        """Return each name's mean unit embedding over `templates`, [names, D] on the CPU. It is not normalized."""
        features = torch.cat(list(self._encode_prompt_batches(sorted(templates), names)))
        return F.normalize(features.float(), dim=1).unflatten(0, (len(templates), len(names))).mean(0).cpu()

    def _encode_prompt_batches(self, templates: Sequence[str], names: Sequence[str]) -> Iterator[Tensor]:
        """Yield the embeddings [batch, D] of every template filled with every name, template by template."""
        if self.packs_prompts and self.text_tower:
            tables = self.word_tokenizer.tokenize_templates(templates, names)
            for tokens, end_indices in zip(*(table.flatten(0, 1).split(self.prompt_batch_size) for table in tables)):
                yield self.text_tower(pack_tokens(tokens, end_indices))
            return
        encode = self.text_tower or self.open_clip_model.to(self.device).encode_text
        prompts = [fill_template(template, name) for template in templates for name in names]
        for start in range(0, len(prompts), self.prompt_batch_size):
            with nullcontext() if self.text_tower else self.autocast():
                features = encode(self.tokenizer(prompts[start : start + self.prompt_batch_size]).to(self.device))
            yield features


def load_clip(encoder: Encoder) -> Clip:
    """Return the open_clip encoder with these settings. The most recent one stays in memory."""
    return reuse_loaded_encoder(Clip(encoder))
