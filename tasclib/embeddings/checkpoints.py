"""Loading an open_clip model, with the preprocessing and the tokenizer that it was trained with."""

from pathlib import Path
from typing import Any

import open_clip
from open_clip.tokenizer import HFTokenizer
from torch import Tensor
from torch.nn import init
from torch.overrides import TorchFunctionMode

from tasclib.embeddings import hub
from tasclib.embeddings.weights import fetch_hub_files, get_local_directory
from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.settings.groups import HF_HUB, LOCAL_DIR, Encoder
from tasclib.utils import runtime

_PREPROCESSING_FIELDS = ("mean", "std", "interpolation", "resize_mode")
_SIGLIP_TOKENIZER_FILENAMES = ("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json")
_TOKENIZER_VOCABULARY_FILENAMES = ("tokenizer.json", "spiece.model")
_MAX_ERROR_LENGTH = 400  # characters; a mismatch of weights lists every layer
_RANDOM_INITIALIZERS = (init.normal_, init.kaiming_uniform_, Tensor.normal_, Tensor.uniform_, Tensor.erfinv_)


class _SkipRandomInitialization(TorchFunctionMode):
    """Skip drawing the initial weights, which dominates the time to load a model. The checkpoint replaces them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def load_model(encoder: Encoder) -> Any:
    """Load the frozen model in float32 on the CPU. Only tensors are read from a weights file."""
    options: dict[str, Any] = {}
    if encoder.has_weights_file:
        _check_architecture(encoder.model)
        weights_path = str(Path(encoder.pretrained).expanduser())
        options = {"pretrained": weights_path, "force_preprocess_cfg": _resolve_file_preprocessing(encoder)}
    elif not encoder.brings_weights:
        _check_architecture(encoder.model)
        _check_tag(encoder.model, encoder.pretrained)
        options = {
            "pretrained": _fetch_tag_weights(encoder.model, encoder.pretrained),
            "force_preprocess_cfg": _get_tag_preprocessing(encoder.model, encoder.pretrained),
        }
    model_name = _resolve_model_name(encoder)
    with runtime.fork_seeded_rng(0), _SkipRandomInitialization():
        try:
            model = open_clip.create_model(model_name, require_pretrained=True, weights_only=True, **options)
        except Exception as error:  # each file format raises its own type
            raise InputError(f"Can't load {encoder.title}: {str(error)[:_MAX_ERROR_LENGTH]}") from error
    return model.eval().requires_grad_(False)


def load_tokenizer(encoder: Encoder) -> Any:
    """Load the tokenizer that the model was trained with."""
    text_config = get_architecture(encoder).get("text_cfg", {})
    try:
        if text_config.get("hf_tokenizer_name") and not encoder.model.startswith(LOCAL_DIR):
            return _load_hub_tokenizer(text_config)
        needs_hub_files = "tiktoken_bpe_path" in text_config and encoder.model.startswith(HF_HUB)
        return open_clip.get_tokenizer(encoder.model if needs_hub_files else _resolve_model_name(encoder))
    except Exception as error:  # each tokenizer library raises its own types
        raise InputError(f"Can't load the tokenizer of {encoder.title}: {error}") from error


def get_architecture(encoder: Encoder) -> dict[str, Any]:
    """Return open_clip's description of the model's layers."""
    _check_architecture(model_name := _resolve_model_name(encoder))
    return open_clip.get_model_config(model_name)


def _resolve_model_name(encoder: Encoder) -> str:
    """Return a name that open_clip loads without a request: an "hf-hub:" model becomes its cached directory."""
    if encoder.model.startswith(HF_HUB):
        return f"{LOCAL_DIR}{fetch_hub_files(encoder)[0].parent}"
    return f"{LOCAL_DIR}{get_local_directory(encoder)}" if encoder.model.startswith(LOCAL_DIR) else encoder.model


def _fetch_tag_weights(model: str, tag: str) -> str:
    """Return the path of a tag's weights on the Hub, or the tag itself if open_clip downloads it from elsewhere."""
    repository, _, filename = open_clip.get_pretrained_cfg(model, tag).get("hf_hub", "").rpartition("/")
    if not repository:
        return tag
    filenames = [str(Path(filename).with_suffix(".safetensors")), filename] if filename else hub.WEIGHT_FILENAMES
    return str(hub.fetch_file(repository, filenames))


def _load_hub_tokenizer(text_config: dict[str, Any]) -> Any:
    repository = text_config["hf_tokenizer_name"]
    options = text_config.get("tokenizer_kwargs", {}) | {"trust_remote_code": False}
    if repository.startswith("timm/") and "SigLIP" in repository:
        # These repositories have no config.json, which transformers requests unless `tokenizer_type` is set.
        options["tokenizer_type"] = "gemma" if "SigLIP2" in repository else "t5"
        for filename in _SIGLIP_TOKENIZER_FILENAMES:
            hub.fetch_file(repository, [filename])
    cached_path = hub.find_cached_file(repository, _TOKENIZER_VOCABULARY_FILENAMES)
    return HFTokenizer(
        str(cached_path.parent) if cached_path else repository,
        context_length=text_config.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH),
        tokenizer_mode=text_config.get("tokenizer_mode"),
        **options,
    )


def _check_architecture(model: str) -> None:
    if open_clip.get_model_config(model) is None:
        raise make_unknown_name_error("model", model, open_clip.list_models())


def _check_tag(model: str, tag: str) -> None:
    tag_config = open_clip.get_pretrained_cfg(model, tag)
    if not tag_config:
        raise make_unknown_name_error(f"pretrained tag of {model}", tag, open_clip.list_pretrained_tags_by_model(model))
    if tag_config.get("quick_gelu") and not open_clip.get_model_config(model).get("quick_gelu"):
        raise InputError(f"The {tag} weights were trained with QuickGELU: use model='{model}-quickgelu'")


def _get_tag_preprocessing(model: str, tag: str) -> dict[str, Any]:
    return {name: open_clip.get_pretrained_cfg(model, tag)[name] for name in _PREPROCESSING_FIELDS}


def _resolve_file_preprocessing(encoder: Encoder) -> dict[str, Any]:
    """Return the preprocessing of a weights file: that of the `preprocessing` tag, else that which all tags share."""
    tags = open_clip.list_pretrained_tags_by_model(encoder.model)
    by_tag = {tag: _get_tag_preprocessing(encoder.model, tag) for tag in tags}
    published = list(by_tag.values())
    by_tag.setdefault("openai", {})  # open_clip's default
    if encoder.preprocessing:
        if encoder.preprocessing not in by_tag:
            raise make_unknown_name_error("preprocessing", encoder.preprocessing, by_tag)
        return by_tag[encoder.preprocessing]
    if any(other != published[0] for other in published):
        raise InputError(
            f"The published weights of {encoder.model} differ in their image preprocessing. Name the tag that your "
            f"file follows in the setting preprocessing: {format_truncated_list(by_tag, len(by_tag))}."
        )
    return published[0] if published else {}
