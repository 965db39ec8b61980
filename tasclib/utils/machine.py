"""The core count and peak memory of this process. Nothing here imports torch."""

import os
import sys


def get_core_count() -> int:
    """Return the number of cores to use: the CPU affinity, capped by SLURM_CPUS_PER_TASK and OMP_NUM_THREADS."""
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"))
    return min([os.process_cpu_count() or 1, *(int(value) for value in values if value.isdecimal() and int(value))])


def get_peak_memory_gb() -> float:
    """Return the peak resident memory of this process, in gigabytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
