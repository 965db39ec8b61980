"""Devices, core counts and platforms other than those of the test machine."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import NOUNS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tasclib import Config, InputError
from tasclib.embeddings.clip import Clip
from tasclib.utils import machine, progress, runtime

META = torch.device("meta")  # its tensors have shapes and a device, but no values


class SingleDeviceMode(TorchDispatchMode):
    """Fail, as a GPU would, on an operation over tensors of two devices, and on an asynchronous copy."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1 or operation is torch.ops.aten.copy_.default, operation
        assert not (kwargs or {}).get("non_blocking"), "an asynchronous copy is safe only on CUDA"
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["tiny", "tiny-resnet", "tiny-padded"])
def test_encoding_stays_on_the_device_with_synchronous_copies(tiny, tiny_weights, monkeypatch, name):
    monkeypatch.setenv("TASC_DEVICE", str(META))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)  # there are no values to copy
    clip = Clip(Config(**tiny | tiny_weights[name]).encoder)
    assert clip.text_tower and (clip.image_tower or clip.open_clip_model.to(META))
    with SingleDeviceMode():
        outputs = clip.encode_pixels(torch.zeros(3, 3, 32, 32)), clip.encode_prompts(NOUNS)
    assert [(output.device, output.shape) for output in outputs] == [(META, (3, 32)), (META, (8, 32))]


def test_device_is_logged_once_and_an_invalid_one_is_refused(tiny, capsys, monkeypatch):
    progress.log_once.cache_clear()
    assert Clip(Config(**tiny).encoder).open_clip_model and Clip(Config(**tiny).encoder).open_clip_model
    assert capsys.readouterr().err.count("on cpu/float32") == 1
    monkeypatch.setenv("TASC_DEVICE", "gpu")
    with pytest.raises(InputError, match="TASC_DEVICE='gpu'"):
        Clip(Config(**tiny).encoder)


def test_padded_prompts_have_smaller_batches(tiny, tiny_weights, monkeypatch):
    monkeypatch.setenv("TASC_DEVICE", str(META))
    packed, padded = (Clip(Config(**tiny | tiny_weights[name]).encoder) for name in ("tiny", "tiny-padded"))
    assert padded.prompt_batch_size * 77 * 32 <= 2**25 and packed.prompt_batch_size > 16 * padded.prompt_batch_size


@pytest.mark.parametrize(("device_name", "expected"), [("cuda:0", torch.bfloat16), ("cuda:1", torch.float32)])
def test_bfloat16_check_reads_the_selected_gpu(monkeypatch, device_name, expected):
    current_indices = [0]

    @contextmanager
    def select_device(device):
        current_indices.append(device.index)
        yield
        current_indices.pop()

    monkeypatch.setenv("TASC_DEVICE", device_name)
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current_indices[-1] == 0)
    assert runtime.get_dtype() == expected


@pytest.mark.parametrize(
    ("slurm_cpus", "omp_threads", "expected"),
    [("", "", 16), ("4", "", 4), ("", "1", 1), ("4", "8", 4), ("", "2,1", 2), ("64", "", 16), ("0", "many", 16)],
)
def test_core_count_respects_the_allocation_and_thread_limit(monkeypatch, slurm_cpus, omp_threads, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm_cpus)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_threads)
    assert machine.get_core_count() == expected


def test_peak_memory_needs_no_resource_module_on_windows(monkeypatch):
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=2.5e9))
    monkeypatch.setitem(sys.modules, "psutil", SimpleNamespace(Process=lambda: process))
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    assert machine.get_peak_memory_gb() == 2.5


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_refuses_an_old_python_and_creates_no_environment(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 6)")
    command = ["make", "install", f"PYTHON={sys.executable}", "VENV=.venv"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True)
    assert result.returncode != 0 and "needs Python 3.14" in result.stderr and not (tmp_path / ".venv").exists()
