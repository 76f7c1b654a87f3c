"""Measurements of speed, memory and statistical quality. See docs/benchmarks.md."""
