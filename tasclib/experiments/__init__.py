"""Benchmark runs, their records, and sweeps of them through papermill."""
