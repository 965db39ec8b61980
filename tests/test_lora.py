"""The LoRA towers, their static-shape step, and merging and exporting their weights."""

import json
import random
import subprocess
import sys
from contextlib import nullcontext

import open_clip
import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import NOUNS, make_unit_vectors, write_source_and_target
from refinement_helpers import (
    PIXELS,
    PROMPTS,
    make_problem,
    make_short_estimator,
    make_tower_inputs,
    make_trained_towers,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tasclib import Config, InputError
from tasclib.baselines import dance, ovanet, source_only, uniot
from tasclib.bench.plain import PlainLora
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.templates import fill_template
from tasclib.methods.tasc.loss import TascLoss
from tasclib.refinement.loop import train_backbone
from tasclib.refinement.lora import Lora, LoraTowers, towers
from tasclib.refinement.merging import merge_lora
from tasclib.refinement.objective import Batch
from tasclib.refinement.replay import capture_cuda_graphs, is_replay_enabled
from tasclib.settings.groups import Training
from tasclib.utils import runtime


def encode_inputs(clip):
    return torch.cat([clip.encode_pixels(PIXELS), clip.encode_prompts(PROMPTS)])


def compute_loss(features):
    return (features[: len(PIXELS)] @ features[len(PIXELS) :].T).square().sum()


def test_new_adapter_changes_nothing(tiny):
    clip = Clip(Config(**tiny).encoder)
    torch.testing.assert_close(LoraTowers(clip, 4)(*make_tower_inputs(clip)), encode_inputs(clip))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_only_q_and_v_get_gradients_and_they_match_open_clip(tiny, precision, tolerance):
    torch.manual_seed(0)
    clip = Clip(Config(**tiny | {"precision": precision}).encoder)
    model = make_trained_towers(clip)
    plain = PlainLora(Clip(Config(**tiny).encoder), model)
    compute_loss(model(*make_tower_inputs(clip))).backward()
    compute_loss(plain(PIXELS, clip.tokenizer(PROMPTS))).backward()
    assert {name.split(".", 3)[3] for name, weight in model.named_parameters() if weight.grad is not None} == {
        f"{tower}.blocks.{block}.{projection}.lora_{factor}.default.weight"
        for tower in ("image", "text")
        for block in (0, 1)
        for projection in "qv"
        for factor in "AB"
    }
    for weight, plain_weight in plain.weight_pairs:
        assert (weight.grad - plain_weight.grad).norm() < tolerance * plain_weight.grad.norm()


class PackedLora(Lora):
    """The reference step: each step's prompts are filled as text and packed, so its shapes vary."""

    def forward(self, inputs, step):
        rng, templates = random.Random(runtime.derive_step_seed(self.seed, step)), self.problem.vocabulary.templates
        prompts = [fill_template(rng.choice(templates), name) for name in self.names]
        model = self.towers.peft_model
        return F.normalize(model.image(inputs)), F.normalize(model.text(self.clip.pack(prompts)))


def test_static_step_has_constant_shapes_and_the_losses_of_the_packed_step(tiny, tmp_path):
    problem, config = make_problem(tiny, tmp_path), Config(**tiny, preset="short", steps=6, batch_size=3)
    names, training, shapes, outputs = ["cat", "dog", "hot-air balloon", "harp"], config.select(Training), set(), []
    for backbone_class in (Lora, PackedLora):
        with runtime.fork_seeded_rng(0):
            backbone = backbone_class(problem, names, training, seed=3)
        history = train_backbone(backbone, TascLoss(2, [0, 2, 3], config), problem, training, seed=3)
        outputs.append([torch.tensor(list(history.values())), *backbone.parameters()])
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    backbone.step_function = lambda *inputs: shapes.add(tuple(tensor.shape for tensor in inputs)) or inputs[0]
    for step in range(20):
        Lora.forward(backbone, PIXELS, step)
    assert len(shapes) == 1


@pytest.mark.slow
def test_step_compiles_to_one_graph(tiny):
    clip, graphs = Clip(Config(**tiny).encoder), []
    model = make_trained_towers(clip)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)  # traces the backward pass too

    compiled = torch.compile(model, backend=record_graph, fullgraph=True, dynamic=False)
    for prompts in (PROMPTS, PROMPTS[::-1]):
        losses = [compute_loss(function(*make_tower_inputs(clip, prompts=prompts))) for function in (compiled, model)]
        torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, weights)] for loss in losses))
    assert len(graphs) == 1


def make_stub_graph(function, static_inputs, allow_unused_input):
    """Emulate `make_graphed_callables`: every call reads `static_inputs` and overwrites the same output."""
    static_output = function(*static_inputs).detach()

    class StubGraph(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                assert static_input.requires_grad == (static_input.data_ptr() == tensor.data_ptr())
                static_input.copy_(tensor)
            with torch.enable_grad():
                context.output = function(*static_inputs)
            return static_output.copy_(context.output).detach()

        @staticmethod
        def backward(context, gradient):
            weights = [tensor for tensor in static_inputs if tensor.requires_grad]
            gradients = torch.autograd.grad(context.output, weights, gradient, allow_unused=allow_unused_input)
            return *[None] * (len(static_inputs) - len(weights)), *gradients

    return StubGraph.apply


@pytest.mark.parametrize("input_count", [1, 3])
def test_replay_over_a_stub_graph_follows_weight_updates_and_retains_outputs(tiny, monkeypatch, input_count):
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_stub_graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    clip = Clip(Config(**tiny).encoder)
    model = make_trained_towers(clip)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    outputs = {capture_cuda_graphs(model, make_tower_inputs(clip)[:input_count]): [], model: []}
    for scale in (2.0, -0.5):
        for function, values in outputs.items():
            features = function(*make_tower_inputs(clip, scale * PIXELS)[:input_count])
            values += [features, torch.autograd.grad(features.sum(), weights, allow_unused=True)]
        for weight in weights:
            weight.data.mul_(2)
    torch.testing.assert_close(*outputs.values())


def test_replay_is_selected_by_its_variable_on_cuda_only(monkeypatch):
    cuda, cpu = torch.device("cuda"), torch.device("cpu")
    monkeypatch.delenv("TASC_CUDA_GRAPHS", raising=False)
    assert not is_replay_enabled(cuda)
    monkeypatch.setenv("TASC_CUDA_GRAPHS", "1")
    assert is_replay_enabled(cuda) and not is_replay_enabled(cpu)
    monkeypatch.setenv("TASC_CUDA_GRAPHS", "yes")
    with pytest.raises(InputError, match="0 or 1"):
        is_replay_enabled(cuda)


class SingleDeviceMode(TorchDispatchMode):
    """Fails, as a GPU would, on an operation over tensors of two devices."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1 or operation is torch.ops.aten.copy_.default, operation
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    "make_objective",
    [
        lambda: TascLoss(2, [0, 3], Config()),
        lambda: source_only.SourceOnly(2, 32),
        lambda: dance.Dance(2, make_unit_vectors(9, 32)),
        lambda: ovanet.OvaNet(2, 32),
        lambda: uniot.UniOT(2, make_unit_vectors(9, 32), Config(method="uniot", batch_size=2, queue_length=4)),
    ],
)
def test_step_keeps_its_tensors_on_the_device(tiny, monkeypatch, make_objective):
    device = torch.device("meta")  # its tensors have shapes but no values
    monkeypatch.setenv("TASC_DEVICE", str(device))
    clip = Clip(Config(**tiny).encoder)
    model, objective, rows = LoraTowers(clip, 2), make_objective().to(device), torch.arange(2, device=device)
    inputs = make_tower_inputs(clip, PIXELS[:4], NOUNS)
    with SingleDeviceMode():
        features = model(*inputs)
        batch = Batch(0, features[:2], rows, features[2:4], rows, features[4:])
        sum(objective(batch).values()).backward()
        with torch.no_grad():
            objective.after_step(batch)
    assert {weight.grad.device for weight in model.parameters() if weight.grad is not None} == {device}


def test_merged_equals_unmerged(tiny):
    clip = Clip(Config(**tiny).encoder)
    model, original_features = make_trained_towers(clip), clip.encode_pixels(PIXELS)
    merged = merge_lora(clip, peft.get_peft_model_state_dict(model.peft_model))
    torch.testing.assert_close(encode_inputs(merged), model(*make_tower_inputs(clip)))
    assert torch.equal(clip.encode_pixels(PIXELS), original_features)
    assert not torch.allclose(merged.encode_pixels(PIXELS), original_features)


@pytest.mark.slow
def test_saved_adapters_load_in_another_process(tiny, tmp_path):
    source, target = write_source_and_target(tmp_path)
    model = make_short_estimator(tiny).fit(source, target)
    model.save(tmp_path / "model")
    architecture = tiny["pretrained"].replace(".safetensors", ".json")
    script = (
        f"import open_clip, tasclib; open_clip.add_model_config({architecture!r});"
        "print(tasclib.TASC.load('model').predict('target').score.tolist())"
    )
    scores = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert json.loads(scores) == pytest.approx(model.predict(target).score.tolist(), abs=1e-6)


def test_adapters_load_in_peft_and_export_to_open_clip(tiny, tmp_path):
    source, target = write_source_and_target(tmp_path)
    model, clip = make_short_estimator(tiny).fit(source, target), Clip(Config(**tiny).encoder)
    model.save(tmp_path / "model")
    expected = merge_lora(clip, model.fitted_.adapter).encode_pixels(PIXELS)
    wrapped = peft.PeftModel.from_pretrained(towers(clip), tmp_path / "model" / "tasc-lora")
    torch.testing.assert_close(F.normalize(wrapped.image(PIXELS)), expected)
    assert len(load_file(tmp_path / "model" / "tasc-lora" / "adapter_model.safetensors")) == 16
    model.export_clip(tmp_path / "clip")
    exported = f"local-dir:{tmp_path / 'clip'}"
    torch.testing.assert_close(open_clip.create_model(exported).eval().encode_image(PIXELS, normalize=True), expected)
    torch.testing.assert_close(
        Clip(Config(model=exported, precision="float32").encoder).encode_pixels(PIXELS), expected
    )


def test_other_architectures_are_refused_by_lora_and_work_with_fast(tiny, tiny_weights, tmp_path):
    model, (source, target) = (
        make_short_estimator(tiny | tiny_weights["tiny-resnet"]),
        write_source_and_target(tmp_path),
    )
    with pytest.raises(InputError, match="tiny-resnet"):
        model.fit(source, target)
    assert model.set_params(preset="fast").fit(source, target).predict(target).score.notna().sum() == 12
