"""Images in int8: the arithmetic, when it is selected, and that a saved model retains its precision."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import CLIP, RESULTS, make_unit_vectors, write_source_and_target
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tasclib import TASC, Config, InputError
from tasclib.embeddings import int8, precision
from tasclib.embeddings.clip import Clip, load_clip
from tasclib.settings.plus import PLUS_MODEL
from tasclib.utils import runtime

FORMAT_2 = Path(__file__).parent / "data" / "format_2"

needs_kernels = pytest.mark.skipif(not int8.has_kernels(torch.device("cpu")), reason="needs AVX2")


@pytest.fixture
def clip_is_checked(monkeypatch):
    """Let `auto` select int8 for the paper's CLIP, whose embeddings and names are available without its weights."""
    monkeypatch.setattr(precision, "CHECKED_IN_INT8", (f"{CLIP}/openai",))


def simulate_cpu(monkeypatch, avx2, bfloat16, amx=False):
    monkeypatch.setenv("TASC_DEVICE", "cpu")
    monkeypatch.setattr(runtime, "cpu_has_bfloat16", lambda: bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(int8, "has_kernels", lambda _: avx2)


def make_layer(input_width, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(input_width, 24).requires_grad_(False)


def test_one_large_channel_is_spread_over_its_group():
    x = torch.zeros(1, 2 * int8.GROUP_SIZE)
    x[0, 3] = 126 * int8.GROUP_SIZE**0.5
    actual = int8.Quantiser()(x)
    assert actual.codes.abs().tolist() == [[126] * int8.GROUP_SIZE + [0] * int8.GROUP_SIZE]
    assert actual.scales.item() == pytest.approx(1)


def test_no_magnitude_in_bfloat16_is_rounded_out_of_range():
    x = torch.zeros(256, int8.GROUP_SIZE)
    x[:, 0] = torch.linspace(1, 2, len(x))
    exact, actual = (int8.Quantiser()(x.to(dtype)).codes.int() for dtype in (torch.float32, torch.bfloat16))
    assert (actual - exact).abs().max() <= 1


@given(st.integers(0, 99), st.integers(1, 8), st.floats(-6, 6))
def test_a_layer_is_within_a_few_percent_at_any_scale(seed, group_count, magnitude):
    reference, x = (
        make_layer(group_count * int8.GROUP_SIZE, seed),
        make_unit_vectors(2, 5, group_count * int8.GROUP_SIZE, seed=seed) * 10**magnitude,
    )
    reference.bias *= 10**magnitude
    x[1, 0] = 0
    actual = int8.Int8Linear(reference)(int8.Quantiser()(x))
    assert (actual - reference(x)).norm() < 0.025 * F.linear(x, reference.weight).norm()
    assert torch.equal(actual[1, 0], reference.bias)


@needs_kernels
def test_the_integer_kernel_equals_the_plain_product_and_never_overflows():
    layer = int8.Int8Linear(make_layer(3072))
    layer.codes[0], layer.codes[1] = layer.codes.max(), layer.codes.min()
    codes = torch.randint(-127, 128, (6, 3072), dtype=torch.int8)
    codes[0], codes[1] = 127, -127
    torch.testing.assert_close(layer.multiply_with_onednn(codes), layer.multiply_as_floats(codes), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", ["tiny", "tiny-gelu", "tiny-padded"])
def test_towers_stay_close_to_open_clip_with_or_without_kernels(tiny, tiny_weights, monkeypatch, name):
    clip, pixels = Clip(Config(**tiny_weights[name], precision="int8").encoder), torch.randn(9, 3, 32, 32)
    actual = clip.encode_pixels(pixels)
    assert (actual * clip.open_clip_model.encode_image(pixels, normalize=True)).sum(1).min() > 0.998
    assert isinstance(clip.image_tower.blocks[-1].q, int8.Int8Linear)
    monkeypatch.setattr(int8, "has_kernels", lambda _: False)
    assert (actual * clip.encode_pixels(pixels)).sum(1).min() > 0.9999
    assert clip.key != Clip(Config(**tiny | tiny_weights[name]).encoder).key


def test_another_architecture_is_refused(tiny, tiny_weights, tmp_path):
    with pytest.raises(InputError, match="int8.*tiny-resnet"):
        TASC("probe", settings=tiny_weights["tiny-resnet"] | {"precision": "int8"}).fit(
            *write_source_and_target(tmp_path)
        )


@pytest.mark.slow
@pytest.mark.parametrize("model", [CLIP, PLUS_MODEL])
def test_real_images_stay_close_to_open_clip(office, model):
    clip = load_clip(Config(model=model, precision="int8").encoder)
    paths = sorted(office.glob("*/**/*0001.jpg"))[::25]
    pixels = torch.stack([clip.preprocess(Image.open(path)) for path in paths])
    actual = torch.stack(list(clip.encode_files(paths)))
    assert (actual * clip.open_clip_model.cpu().encode_image(pixels, normalize=True)).sum(1).min() > 0.997
    assert torch.equal(next(clip.encode_files(paths[3:])), actual[3])


@pytest.mark.parametrize(
    ("settings", "avx2", "bfloat16", "expected"),
    [
        ({"model": PLUS_MODEL}, True, False, "int8"),
        ({"model": PLUS_MODEL}, True, True, "int8"),
        ({"model": PLUS_MODEL}, False, False, "float32"),
        ({}, True, False, "float32"),
        ({"model": "ViT-L-14-quickgelu"}, True, False, "float32"),
        ({"model": PLUS_MODEL, "precision": "float"}, True, False, "float32"),
        ({"model": PLUS_MODEL, "precision": "float"}, True, True, "bfloat16"),
        ({"precision": "int8"}, False, True, "int8"),
    ],
)
def test_auto_selects_int8_only_where_it_is_validated_and_faster(monkeypatch, settings, avx2, bfloat16, expected):
    simulate_cpu(monkeypatch, avx2, bfloat16)
    assert precision.resolve_precision(Config(**settings).encoder) == expected


def test_a_cpu_with_matrix_units_stays_in_bfloat16(monkeypatch):
    simulate_cpu(monkeypatch, avx2=True, bfloat16=True, amx=True)
    assert precision.resolve_precision(Config(model=PLUS_MODEL).encoder) == "bfloat16"


def test_published_score_changes_justify_the_validated_weights():
    table = pd.read_csv(RESULTS / "tables" / "table_precision.csv")
    largest_change = table.Change.astype(float).abs().groupby(table.Encoder).max()
    assert (*largest_change.index[largest_change < 0.2],) == precision.CHECKED_IN_INT8


@pytest.mark.usefixtures("clip_is_checked")
@pytest.mark.parametrize(("avx2", "expected"), [(True, "int8"), (False, "float32")])
def test_saved_model_retains_its_precision_on_any_machine(task, tmp_path, monkeypatch, avx2, expected):
    simulate_cpu(monkeypatch, avx2, bfloat16=False)
    source, target = task.problem.source.numpy(), task.problem.target.numpy()
    labels = [task.problem.classes[label] for label in task.problem.labels]
    TASC("zero_shot").fit(source, target, labels).save(tmp_path)
    simulate_cpu(monkeypatch, not avx2, bfloat16=False)
    assert TASC.load(tmp_path).encoder().precision == expected


@pytest.mark.usefixtures("clip_is_checked")
def test_a_model_of_format_2_stays_in_floating_point(monkeypatch):
    simulate_cpu(monkeypatch, avx2=True, bfloat16=False)
    expected = json.loads((FORMAT_2 / "predictions.json").read_text())
    model = TASC.load(FORMAT_2)
    table = model.predict(make_unit_vectors(6, 512))
    assert model.encoder().precision == "float32"
    assert table.label.tolist() == expected["label"]
    assert table.score.tolist() == pytest.approx(expected["score"], abs=1e-4)
