"""Loading weights and tokenizers from files, directories and the Hugging Face cache."""

import json
import os
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import open_clip
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import load_file

from tasclib import Config, InputError
from tasclib.embeddings import checkpoints, hub, weights
from tasclib.embeddings.clip import Clip
from tasclib.settings.groups import PAPER_MODEL
from tasclib.settings.plus import PLUS_MODEL
from tasclib.utils import progress

PAPER_REPOSITORY = "timm/vit_base_patch16_clip_224.openai"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def block_network(monkeypatch):
    """Fail the test at any attempt to connect. `pytest.fail` raises past `except Exception`."""
    huggingface_hub.close_session()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("resolved a host"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))


def add_snapshot(hub_cache, repository, small_encoder, revision="0" * 40):
    """Cache the small encoder's files as the main branch of `repository`, and return their directory."""
    directory = hub_cache / f"models--{repository.replace('/', '--')}"
    (directory / "refs").mkdir(parents=True, exist_ok=True)
    (directory / "refs" / "main").write_text(revision)
    return Path(shutil.copytree(small_encoder["model"].removeprefix("local-dir:"), directory / "snapshots" / revision))


def record_model_options(monkeypatch):
    calls = []
    monkeypatch.setattr(open_clip, "create_model", lambda _, **options: calls.append(options) or torch.nn.Identity())
    return calls


def test_cached_repository_loads_without_a_request(tiny, small_encoder, hub_cache, monkeypatch):
    add_snapshot(hub_cache, "example/small", small_encoder)
    block_network(monkeypatch)
    cached, local = (Clip(Config(model=model).encoder) for model in ("hf-hub:example/small", small_encoder["model"]))
    assert torch.equal(cached.encode_prompts(["a dog"]), local.encode_prompts(["a dog"]))
    assert cached.key == local.key


def test_cached_tag_loads_without_a_request(small_encoder, hub_cache, monkeypatch):
    snapshot = add_snapshot(hub_cache, "laion/CLIP-ViT-L-14-laion2B-s32B-b82K", small_encoder)
    calls = record_model_options(monkeypatch)
    block_network(monkeypatch)
    checkpoints.load_model(Config(model="ViT-L-14", pretrained="laion2b_s32b_b82k").encoder)
    assert Path(calls[0]["pretrained"]).parent == snapshot
    assert calls[0]["force_preprocess_cfg"]["mean"] == (0.5, 0.5, 0.5)


def test_pinned_revision_is_loaded_after_the_main_branch_moves(small_encoder, hub_cache, monkeypatch):
    pinned = add_snapshot(hub_cache, PAPER_REPOSITORY, small_encoder, hub.PINNED_REVISIONS[PAPER_REPOSITORY])
    add_snapshot(hub_cache, PAPER_REPOSITORY, small_encoder, "1" * 40)
    calls = record_model_options(monkeypatch)
    block_network(monkeypatch)
    checkpoints.load_model(Config().encoder)
    assert Path(calls[0]["pretrained"]).parent == pinned


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dog_token"), [(PAPER_MODEL, 1929), (PLUS_MODEL, 5929)])
def test_default_encoders_load_without_a_request(monkeypatch, model, dog_token):
    encoder, calls = Config(model=model).encoder, record_model_options(monkeypatch)
    checkpoints.load_model(encoder)
    checkpoints.load_tokenizer(encoder)  # these two fill an empty cache
    block_network(monkeypatch)
    checkpoints.load_model(encoder)
    assert Path(calls[-1]["pretrained"]).parent.name in hub.PINNED_REVISIONS.values()
    assert dog_token in checkpoints.load_tokenizer(encoder)(["a dog"])


def test_download_announces_its_size_and_caps_the_timeout(hub_cache, monkeypatch, capsys):
    def get_metadata(url, timeout):
        assert timeout * 1000 < 2**31
        if url.endswith(".safetensors"):
            raise HfHubHTTPError("absent", response=SimpleNamespace(status_code=404, headers={}, request=None))
        return SimpleNamespace(size=598_500_001)

    def download(repository, filename, revision):
        assert f"{filename} (599 MB)" in capsys.readouterr().err
        return f"{revision}/{filename}"

    progress.log_once.cache_clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    path = hub.fetch_file(PAPER_REPOSITORY, hub.WEIGHT_FILENAMES)
    assert path.parts == (hub.PINNED_REVISIONS[PAPER_REPOSITORY], "open_clip_pytorch_model.bin")


def test_uncached_tokenizer_is_refused_offline(hub_cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    block_network(monkeypatch)
    with pytest.raises(InputError, match=r"(?s)tokenizer.*'timm/ViT-L-16-SigLIP2-256'.*HF_HOME"):
        checkpoints.load_tokenizer(Config(model="ViT-L-16-SigLIP2-256").encoder)


def test_checkpoint_replaces_every_uninitialized_weight(tiny, tiny_weights):
    for settings in tiny_weights.values():
        loaded = Clip(Config(**settings).encoder).open_clip_model.state_dict()
        torch.testing.assert_close(dict(loaded), load_file(settings["pretrained"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"model": "ViT-B-16"}, "quickgelu"), ({"model": "ViT-B-61"}, "ViT-B-61"), ({"pretrained": "no.pt"}, "no.pt")],
)
def test_invalid_checkpoints_are_refused(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        _ = Clip(Config(**settings).encoder).open_clip_model


def test_checkpoint_cannot_run_code(tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save(Payload(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="weights.pt"):
        _ = Clip(Config(**tiny | {"pretrained": tmp_path / "weights.pt"}).encoder).open_clip_model
    assert not (tmp_path / "executed").exists()


def test_weights_file_gets_the_preprocessing_of_its_architecture(monkeypatch):
    calls = record_model_options(monkeypatch)
    checkpoints.load_model(Config(model="ViT-B-16-SigLIP2", pretrained="custom.pt").encoder)
    checkpoints.load_model(Config(model="ViT-L-14", pretrained="custom.pt", preprocessing="laion2b_s32b_b82k").encoder)
    assert [options["force_preprocess_cfg"]["mean"] for options in calls] == [(0.5, 0.5, 0.5)] * 2
    assert calls[0]["force_preprocess_cfg"]["resize_mode"] == "squash"
    with pytest.raises(InputError, match="preprocessing: .*laion2b"):
        checkpoints.load_model(Config(model="ViT-L-14", pretrained="custom.pt").encoder)


def test_directories_are_keyed_by_their_contents(small_encoder, tmp_path):
    def compute_key(model):
        return weights.compute_weights_key(Config(model=model).encoder)

    directory = shutil.copytree(small_encoder["model"].removeprefix("local-dir:"), tmp_path / "copy")
    model, config_path = f"local-dir:{directory}", directory / weights.CONFIG_FILE
    assert compute_key(model) == compute_key(small_encoder["model"])
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"preprocess_cfg": {"mean": [0, 0, 0]}}))
    assert compute_key(model) != compute_key(small_encoder["model"])
    assert list(Clip(Config(model=model).encoder).preprocessing.mean) == [0, 0, 0]
    (directory / hub.WEIGHT_FILENAMES[0]).unlink()
    with pytest.raises(InputError, match="file of weights"):
        compute_key(model)
