"""timm models, precomputed features, and the check that features come from the named encoder."""

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import make_image, make_unit_vectors, write_images
from safetensors.torch import save_file

from tasclib import Config, InputError
from tasclib.data import shipped
from tasclib.embeddings import hub
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.images import embed_files
from tasclib.embeddings.loading import load_encoder
from tasclib.embeddings.store import l2_normalize
from tasclib.embeddings.validation import check_feature_origin
from tasclib.embeddings.weights import compute_weights_key

RESNET, VIT = "test_resnet.r160_in1k", "test_vit.r160_in1k"


def make_settings(model, **settings):
    return Config(method="probe", model=model, **{"precision": "float32"} | settings).encoder


@pytest.fixture(scope="session")
def timm_weights_directory(tmp_path_factory):
    """Random weights for two of timm's smallest architectures."""
    directory = tmp_path_factory.mktemp("timm")
    for name in (RESNET, VIT):
        save_file(timm.create_model(name).state_dict(), directory / f"{name}.safetensors")
    return directory


@pytest.fixture
def stub_hub(timm_weights_directory, tmp_path, monkeypatch):
    """Serve those weights in place of the published ones, on the CPU and with an empty cache."""
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TASC_DEVICE", "cpu")
    monkeypatch.setattr(hub, "fetch_file", lambda name, _: timm_weights_directory / f"{name[5:]}.safetensors")
    return timm_weights_directory


@pytest.mark.parametrize("name", [RESNET, VIT])
def test_timm_embeddings_equal_pooled_features_with_timm_preprocessing(stub_hub, tmp_path, name):
    paths = sorted(map(str, write_images(tmp_path / "images", 3).iterdir()))
    model = timm.create_model(name, checkpoint_path=stub_hub / f"{name}.safetensors").eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(make_image(seed)) for seed in range(3)])
    expected = F.normalize(model.forward_head(model.forward_features(pixels), pre_logits=True))
    embeddings = embed_files(load_encoder(make_settings(f"timm:{name}")), paths).vectors
    torch.testing.assert_close(embeddings, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", [RESNET, VIT])
def test_size_suffix_sets_the_input_size_and_the_key(stub_hub, name):
    default, resized = (load_encoder(make_settings(f"timm:{name}{suffix}")) for suffix in ("", "@64"))
    pixels = resized.preprocess(make_image(0))
    assert (default.image_size, resized.image_size, pixels.shape) == (160, 64, (3, 64, 64))
    assert resized.encode_pixels(pixels[None]).norm() == pytest.approx(1) and default.key != resized.key


def test_name_without_a_tag_is_keyed_by_the_default_tag():
    assert compute_weights_key(make_settings("timm:test_vit@64")) == f"timm:{VIT}@64"


@pytest.mark.parametrize(
    ("model", "precision", "expected_message"),
    [
        ("timm:resnet50.a1_in1", "auto", "Did you mean 'timm:resnet50.a1_in1k'"),
        ("timm:resnet50.a1_in1", "int8", "int8"),
        ("timm:no_such_architecture", "auto", "no pretrained model"),
        (f"timm:{RESNET}@large", "auto", "timm:NAME@SIZE"),
        (f"timm:{VIT}@10", "auto", "Can't load"),
        ("precomputed", "auto", "can't encode images"),
    ],
)
def test_invalid_encoders_are_refused(stub_hub, tmp_path, model, precision, expected_message):
    paths = [str(write_images(tmp_path / "images", 1) / "0.png")]
    with pytest.raises(InputError, match=expected_message):
        embed_files(load_encoder(make_settings(model, precision=precision)), paths)


@pytest.mark.parametrize("name", shipped.NAMES)
def test_bundled_embeddings_pass_the_origin_check_without_weights(name):
    clip = Clip(Config().encoder)
    for domain in shipped.load_catalogue(name).domains:
        check_feature_origin(clip, l2_normalize(shipped.load_vectors(name, domain)[:1]))
    assert "open_clip_model" not in vars(clip)


def test_foreign_rotated_and_centred_features_are_refused():
    clip, embeddings = Clip(Config().encoder), l2_normalize(shipped.load_vectors("office31", "dslr"))
    rotation = torch.linalg.qr(make_unit_vectors(512, 512)).Q
    for features in (make_unit_vectors(99, 512).abs(), embeddings @ rotation, embeddings - embeddings.mean(0)):
        with pytest.raises(InputError, match="not embeddings of ViT-B-16/openai.*'precomputed'"):
            check_feature_origin(clip, F.normalize(features))


def test_origin_check_encodes_reference_images_for_other_weights(tiny):
    clip = Clip(Config(**tiny).encoder)
    embeddings = clip.encode_pixels(torch.stack([clip.preprocess(make_image(seed)) for seed in range(8)]))
    check_feature_origin(clip, embeddings)
    with pytest.raises(InputError, match="not embeddings of"):
        check_feature_origin(clip, -embeddings)


def test_text_free_encoders_check_only_the_width(stub_hub):
    encoder = load_encoder(make_settings(f"timm:{VIT}"))
    check_feature_origin(encoder, make_unit_vectors(5, 64))
    check_feature_origin(load_encoder(make_settings("precomputed", precision="auto")), make_unit_vectors(5, 7))
    with pytest.raises(InputError, match="7 dimensions.* 64"):
        check_feature_origin(encoder, make_unit_vectors(5, 7))
