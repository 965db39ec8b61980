"""Device, precision, threads and seeds."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from tasclib.errors import InputError

_SEED_STRIDE = 1_000_003  # a prime above the maximum step count of a run


def get_device() -> torch.device:
    """Return the device that `TASC_DEVICE` names, else CUDA, else MPS, else the CPU."""
    if device_name := os.environ.get("TASC_DEVICE"):
        try:
            return torch.device(device_name)
        except RuntimeError:
            raise InputError(f"TASC_DEVICE={device_name!r} is not a device such as cpu, cuda, cuda:1 or mps") from None
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def get_dtype(precision: str = "auto") -> torch.dtype:
    """Return the dtype that `precision` names, else bfloat16 if the device supports it natively, else float32."""
    if precision == "float32":
        return torch.float32
    if precision == "bfloat16":
        return torch.bfloat16
    device = get_device()
    if device.type == "cuda":
        with torch.cuda.device(device):  # the check reads the current GPU
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and cpu_has_bfloat16()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that `ATEN_CPU_CAPABILITY` does not disable."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator for libraries that take no other, then restore it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def derive_step_seed(seed: int, step: int) -> int:
    """Return the seed of one step of the run with `seed`."""
    return (seed * _SEED_STRIDE + step) % 2**32


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run torch and BLAS on one thread, so that the rounding of small products is independent of the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(thread_count)


def map_on_cores[Result](function: Callable[[torch.Tensor], Result], batches: Sequence[torch.Tensor]) -> list[Result]:
    """Apply `function` to each batch on one thread. Threads that shared a batch would synchronize every operation."""
    thread_count = torch.get_num_threads()
    with (
        limit_to_one_thread(),
        ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        return list(pool.map(function, batches))


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Enable mixed precision if `dtype` is bfloat16. The weight cache is off, as CUDA graph capture requires."""
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype == torch.bfloat16 else nullcontext()
