"""Devices, compilation, threads, and the executor that maps work over the datasets of a batch."""
