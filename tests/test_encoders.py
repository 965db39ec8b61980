"""The optimized towers against open_clip, and an image's named features."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import make_image, make_unit_vectors, write_images
from PIL import Image

from tasclib import Config, InputError
from tasclib.data import shipped
from tasclib.data.datasets import read_catalogue
from tasclib.embeddings import images
from tasclib.embeddings.clip import Clip, load_clip
from tasclib.embeddings.features import EMBEDDING, PATCH_MEAN
from tasclib.embeddings.vocabulary import Vocabulary
from tasclib.problem import Pixels, Problem
from tasclib.settings.plus import PLUS_MODEL

PROMPTS = ["a photo of a dog.", "a photo of a dog house.", "a photo of a dog.", "Café's  T-shirt!.", "", "long " * 99]


@pytest.mark.parametrize("name", ["tiny", "tiny-gelu", "tiny-resnet", "tiny-padded"])
def test_encoders_equal_open_clip(tiny, tiny_weights, name):
    clip, pixels = Clip(Config(**tiny | tiny_weights[name]).encoder), torch.randn(3, 3, 32, 32)
    assert (clip.image_tower is None) == (name == "tiny-resnet") and clip.text_tower is not None
    torch.testing.assert_close(clip.encode_pixels(pixels), clip.open_clip_model.encode_image(pixels, normalize=True))
    expected = clip.open_clip_model.encode_text(clip.tokenizer(PROMPTS), normalize=True)
    torch.testing.assert_close(clip.encode_prompts(PROMPTS), expected)


@pytest.mark.parametrize("name", ["tiny", "tiny-padded"])
def test_ensembles_average_open_clip_embeddings_across_batches(tiny, tiny_weights, name):
    clip = Clip(Config(**tiny | tiny_weights[name]).encoder)
    clip.prompt_batch_size = 4
    templates, names = ["the {}.", "a {} or a {}", "{}"], ["cat", "ring binder", "c++"]
    tokens = clip.tokenizer([template.replace("{}", name) for name in names for template in templates])
    expected = clip.open_clip_model.encode_text(tokens, normalize=True).unflatten(0, (3, 3)).mean(1)
    torch.testing.assert_close(clip.encode_ensembles(templates, names), expected)


def test_embeddings_are_independent_of_thread_count(tiny):
    clip, pixels = Clip(Config(**tiny).encoder), torch.randn(11, 3, 32, 32)
    embeddings = []
    for thread_count in (3, 1, torch.get_num_threads()):
        torch.set_num_threads(thread_count)
        embeddings.append(clip.encode_pixels(pixels))
        assert torch.get_num_threads() == thread_count
    assert torch.equal(embeddings[0], embeddings[1]) and not embeddings[0].requires_grad


@pytest.mark.parametrize(
    ("name", "last_block", "first_patch"),
    [("tiny", "transformer.resblocks.1", 1), ("tiny-padded", "trunk.blocks.1", 0)],
)
def test_patch_mean_averages_the_input_of_the_last_block(tiny, tiny_weights, name, last_block, first_patch):
    clip, pixels, inputs = Clip(Config(**tiny | tiny_weights[name]).encoder), torch.randn(3, 3, 32, 32), []
    features = clip.extract_pixel_features(pixels)
    clip.open_clip_model.visual.get_submodule(last_block).register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    clip.open_clip_model.encode_image(pixels)
    assert tuple(features) == clip.feature_names == (EMBEDDING, PATCH_MEAN)
    torch.testing.assert_close(features[PATCH_MEAN], F.normalize(inputs[0][:, first_patch:].mean(1)))


def make_text_free_problem(clip, directory):
    paths = sorted(map(str, write_images(directory, 5).iterdir()))
    source, target = Pixels(paths[:2]), Pixels(paths[2:])
    return Problem(["a", "b"], source.embed(clip), torch.arange(2), target.embed(clip), clip, source, target)


def test_problem_reads_a_second_feature_from_the_cache(tiny, tmp_path, monkeypatch):
    clip = Clip(Config(**tiny).encoder)
    problem = make_text_free_problem(clip, tmp_path / "images")
    pixels = torch.stack([clip.preprocess(make_image(seed)) for seed in range(5)])
    expected = clip.extract_pixel_features(pixels)[PATCH_MEAN]
    monkeypatch.setattr(clip, "extract_file_features", lambda _: pytest.fail("encoded again"))
    torch.testing.assert_close(torch.cat(problem.extract_feature(PATCH_MEAN)), expected, atol=5e-4, rtol=0)
    assert problem.extract_feature(EMBEDDING)[1] is problem.target


def test_unavailable_features_are_refused(tiny, tiny_weights, tmp_path):
    problem = make_text_free_problem(Clip(Config(**tiny | tiny_weights["tiny-resnet"]).encoder), tmp_path / "images")
    with pytest.raises(InputError, match="'patch_mean'. Choose from: embedding"):
        problem.extract_feature(PATCH_MEAN)
    with pytest.raises(InputError, match="'patch_mean' needs image files"):
        replace(problem, source_pixels=None).extract_feature(PATCH_MEAN)


def test_problem_without_text_encoder_has_an_image_encoder_and_a_key(tiny):
    clip = Clip(Config(**tiny).encoder)
    text_free = Problem(["a", "b"], make_unit_vectors(2, 32), torch.arange(2), make_unit_vectors(3, 32), clip)
    with_text = replace(text_free, encoders=Vocabulary(clip, "single", "exact", ["cat"]))
    assert text_free.image_encoder is with_text.image_encoder is with_text.vocabulary.clip is clip
    assert (
        with_text.has_text_encoder
        and not text_free.has_text_encoder
        and text_free.compute_key() != with_text.compute_key()
    )
    with pytest.raises(InputError, match="no text encoder"):
        _ = text_free.vocabulary


@pytest.mark.slow
def test_real_text_encoder_matches_open_clip():
    clip = load_clip(Config().encoder)
    expected = clip.open_clip_model.cpu().encode_text(clip.tokenizer(PROMPTS), normalize=True)
    assert (clip.encode_prompts(PROMPTS) * expected).sum(1).min() > 0.999


@pytest.mark.slow
def test_real_images_match_open_clip_and_the_shipped_embeddings(office, monkeypatch):
    monkeypatch.setenv("TASC_DATA", str(office.parent))
    clip, catalogue = load_clip(Config().encoder), read_catalogue("office31", ("amazon", "dslr", "webcam"))
    monkeypatch.setenv("TASC_DATA", os.devnull)
    for name, domain in catalogue.domains.items():
        assert catalogue.keys[name] == read_catalogue("office31", ()).keys[name]
        paths = domain.paths[:5]
        embeddings = images.embed_files(clip, paths).vectors
        pixels = torch.stack([clip.preprocess(Image.open(path)) for path in paths])
        assert (embeddings * clip.open_clip_model.cpu().encode_image(pixels, normalize=True)).sum(1).min() > 0.999
        assert (embeddings * torch.tensor(shipped.load_vectors("office31", name)[:5])).sum(1).min() > 0.999
    assert torch.equal(next(clip.encode_files(paths[3:4])), list(clip.encode_files(paths))[3])


@pytest.mark.slow
def test_large_jpeg_decoded_at_reduced_size_has_the_same_embedding(office, tmp_path):
    clip, path = load_clip(Config().encoder), tmp_path / "large.jpg"
    Image.open(next(office.glob("dslr/**/mug/*1.jpg"))).resize((4000, 3000)).save(path, quality=95)
    assert next(clip.encode_files([path])) @ clip.encode_pixels(clip.preprocess(Image.open(path))[None])[0] > 0.999


@pytest.mark.slow
def test_default_image_encoder_equals_open_clip_without_importing_it(tmp_path):
    make_image(0, (300, 170)).save(tmp_path / "image.png")
    script = (
        "import sys, torch, tasclib\n"
        "from tasclib.embeddings.clip import Clip\n"
        f"clip = Clip(tasclib.Config(model={PLUS_MODEL!r}, precision='float32').encoder)\n"
        "torch.save(next(clip.encode_files([sys.argv[1] + '/image.png'])), sys.argv[1] + '/embedding.pt')\n"
        "assert not {'open_clip', 'timm', 'torchvision', 'transformers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=os.environ | {"TASC_DEVICE": "cpu"})
    clip = Clip(Config(model=PLUS_MODEL).encoder)
    pixels = clip._transform(Image.open(tmp_path / "image.png"))
    assert torch.equal(clip.preprocess(Image.open(tmp_path / "image.png")), pixels)
    expected = clip.open_clip_model.encode_image(pixels[None], normalize=True)[0]
    torch.testing.assert_close(torch.load(tmp_path / "embedding.pt"), expected)
