"""Keys and locations of a checkpoint's weights. Only a timm name without a tag imports torch."""

import re
from pathlib import Path

from tasclib.embeddings import hub
from tasclib.errors import InputError
from tasclib.settings.groups import HF_HUB, LOCAL_DIR, PRECOMPUTED, TIMM, WEIGHT_SUFFIXES, Encoder
from tasclib.utils.storage import compute_cached_file_digest, compute_digest

CONFIG_FILE = "open_clip_config.json"
_TOKENIZER_SUFFIXES = (".json", ".model", ".txt")
_TIMM_MODEL = re.compile(rf"{TIMM}([\w.-]+)(?:@([1-9]\d{{1,3}}))?")


def compute_weights_key(encoder: Encoder) -> str:
    """Return the name of a published tag, or a digest of the contents of a file, directory or Hub repository."""
    if encoder.model == PRECOMPUTED:
        return PRECOMPUTED
    if encoder.model.startswith(TIMM):
        return _add_default_timm_tag(encoder.model)
    if encoder.model.startswith(LOCAL_DIR):
        return _compute_contents_key(_list_local_files(get_local_directory(encoder)))
    if encoder.model.startswith(HF_HUB):
        return _compute_contents_key(fetch_hub_files(encoder))
    if not encoder.has_weights_file:
        return f"{encoder.model}/{encoder.pretrained}"
    path = Path(encoder.pretrained).expanduser()
    if not path.is_file():
        raise InputError(f"pretrained: there is no file {path}")
    return f"{encoder.model}/{compute_cached_file_digest(path)}"


def get_local_directory(encoder: Encoder) -> Path:
    """Return the directory of a "local-dir:" model."""
    return Path(encoder.model.removeprefix(LOCAL_DIR)).expanduser()


def fetch_hub_files(encoder: Encoder) -> list[Path]:
    """Return the configuration file and the weights file of an "hf-hub:" model, downloading those not cached."""
    repository = encoder.model.removeprefix(HF_HUB)
    weights_path = hub.fetch_file(repository, hub.WEIGHT_FILENAMES)  # first: a download may advance the cached branch
    return [hub.fetch_file(repository, [CONFIG_FILE]), weights_path]


def parse_timm_model(model: str) -> tuple[str, int | None]:
    """Split "timm:NAME" or "timm:NAME@SIZE" into the name and the input size, which is None if absent."""
    if not (match := _TIMM_MODEL.fullmatch(model)):
        raise InputError(
            f"model={model!r} must be timm:NAME, or timm:NAME@SIZE with an input size of 10 to 9999 pixels"
        )
    return match[1], int(match[2]) if match[2] else None


def _add_default_timm_tag(model: str) -> str:
    """Name the weights of an architecture without a tag, whose default depends on the version of timm."""
    name, _ = parse_timm_model(model)
    if "." in name:
        return model
    import timm

    weights_config = timm.get_pretrained_cfg(name)
    return (
        model.replace(TIMM + name, f"{TIMM}{name}.{weights_config.tag}")
        if weights_config and weights_config.tag
        else model
    )


def _compute_contents_key(paths: list[Path]) -> str:
    return compute_digest({path.name: compute_cached_file_digest(path) for path in paths})


def _list_local_files(directory: Path) -> list[Path]:
    paths = [path for path in directory.glob("*") if path.name.endswith(WEIGHT_SUFFIXES + _TOKENIZER_SUFFIXES)]
    if directory / CONFIG_FILE not in paths or not any(path.name.endswith(WEIGHT_SUFFIXES) for path in paths):
        raise InputError(f"model: {directory} must hold {CONFIG_FILE} and a file of weights")
    return paths
