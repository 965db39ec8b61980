import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tasclib import Config

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

DATA = Path(os.environ["TASC_DATA"]).resolve() if os.environ.get("TASC_DATA") else None
TINY = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
ARCHITECTURES = {
    "tiny": TINY,
    "tiny-gelu": TINY | {"quick_gelu": False},
    "tiny-resnet": TINY | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}},
    "tiny-padded": {
        "embed_dim": 32,
        "custom_text": True,
        "vision_cfg": {"image_size": 32, "timm_model_name": "tiny_map_vit", "timm_pool": "map", "timm_proj": "none"},
        "text_cfg": TINY["text_cfg"] | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
}


def pytest_configure(config):
    """The workers of pytest-xdist inherit this, and would otherwise each take every core."""
    if getattr(config.option, "numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, pytestconfig):
    """Point TASC_CACHE and TASC_DATA at temporary directories.

    Embeddings are keyed by contents and code, so all workers and later runs share them through pytest's cache.
    """
    cache_directory = tmp_path_factory.mktemp("cache")
    for name in ("images", "banks", "names"):
        (cache_directory / name).symlink_to(pytestconfig.cache.mkdir(f"tasclib-{name}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASC_CACHE", str(cache_directory))
        patch.setenv("TASC_DATA", str(tmp_path_factory.mktemp("no-data")))
        yield


def _require_dataset(name):
    if DATA is None or not (DATA / name).is_dir():
        pytest.skip(f"needs {name} under TASC_DATA")
    return DATA / name


@pytest.fixture(scope="session")
def office():
    return _require_dataset("office31")


@pytest.fixture(scope="session")
def lists():
    return _require_dataset("lists")


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Random checkpoints of small architectures, as the settings that name them."""
    import open_clip
    from safetensors.torch import save_file
    from timm.models import VisionTransformer, register_model

    @register_model
    def tiny_map_vit(**_):
        return VisionTransformer(32, 8, 3, 0, "map", embed_dim=32, depth=2, num_heads=2, class_token=False)

    directory, settings_by_name = tmp_path_factory.mktemp("tiny"), {}
    for name, architecture in ARCHITECTURES.items():
        (directory / f"{name}.json").write_text(json.dumps(architecture))
        open_clip.add_model_config(directory / f"{name}.json")
        torch.manual_seed(0)
        weights = open_clip.create_model(name).state_dict()
        weights |= {key: 0.1 * torch.randn_like(value) for key, value in weights.items() if key.endswith("bias")}
        save_file(weights, directory / f"{name}.safetensors")
        settings_by_name[name] = {"model": name, "pretrained": str(directory / f"{name}.safetensors")}
    return settings_by_name


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    """Settings of a small random CLIP that subprocesses and kernels can load too. Its noun bank is cached."""
    import open_clip
    from safetensors.torch import save_file

    directory = tmp_path_factory.mktemp("encoder") / "small"
    directory.mkdir()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**TINY).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    return {"model": f"local-dir:{directory}", "templates": "single"}


@pytest.fixture
def tiny(tiny_weights, tmp_path, monkeypatch):
    """Settings for a tiny CLIP in float32 on the CPU, with an empty cache."""
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TASC_DEVICE", "cpu")
    return tiny_weights["tiny"] | {"precision": "float32"}


@pytest.fixture(scope="session")
def task(isolated_environment):
    from tasclib.experiments.task import load_task

    return load_task(Config(source="dslr"))
