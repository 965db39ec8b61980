"""Benchmarks of the optimised stages against plain baselines. Each ratio is measured in one process."""
