"""Run one benchmark: python -m benchmarks [NAME [ARGUMENT ...]]."""

import argparse
from importlib import import_module

BENCHMARK_NAMES = [
    "mixtures",
    "scaling",
    "rates",
    "accelerators",
    "convergence",
    "maxima",
    "inference",
    "families",
    "sequences",
    "decisions",
    "outside_memory",
    "gpu",
    "gpu_programs",
    "sweep",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", nargs="?", default="mixtures", choices=BENCHMARK_NAMES)
    parser.add_argument(
        "arguments", nargs="*", help="the parts of gpu, or the models of gpu_programs"
    )
    options = parser.parse_args()
    import_module(f"benchmarks.{options.name}").main(*options.arguments)
