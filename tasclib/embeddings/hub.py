"""Files on the Hugging Face Hub. A cached file is used without a request."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from tasclib.errors import InputError
from tasclib.utils import progress

# The commits whose weights produced the bundled embeddings, the noun banks and the published records.
PINNED_REVISIONS = {
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
WEIGHT_FILENAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_MAX_TIMEOUT_SECONDS = 86_400  # a timeout above 24 days overflows the selector of each new connection


def find_cached_file(repository: str, filenames: Sequence[str]) -> Path | None:
    """Return the path of the first of `filenames` that the Hub cache holds, or None."""
    from huggingface_hub import try_to_load_from_cache

    paths = (try_to_load_from_cache(repository, name, revision=PINNED_REVISIONS.get(repository)) for name in filenames)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def fetch_file(repository: str, filenames: Sequence[str]) -> Path:
    """Return the path of a cached file, or announce its size and download it.

    Parameters
    ----------
    repository
        The repository's name, as "owner/model".
    filenames
        Alternative files, in order of preference.
    """
    try:
        return find_cached_file(repository, filenames) or _download_file(repository, filenames)
    except Exception as error:  # the Hub client and its HTTP library share no base class
        raise InputError(
            f"Can't download {filenames[0]} from the Hugging Face repository {repository!r}: {error}\n"
            "Check the name and the network connection, or set HF_HOME to a cache that holds the file."
        ) from error


def _download_file(repository: str, filenames: Sequence[str]) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    timeout = constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    revision = PINNED_REVISIONS.get(repository)
    filename, *alternatives = filenames
    try:
        size = get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision), timeout=timeout).size or 0
    except HfHubHTTPError as error:
        if not alternatives or error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        return _download_file(repository, alternatives)
    size_text = f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
    progress.log_once(f"Downloading {filename} ({size_text}) from the Hugging Face repository {repository}")
    return Path(hf_hub_download(repository, filename, revision=revision))
