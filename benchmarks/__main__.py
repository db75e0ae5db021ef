"""Benchmarks mcvae and its peers on the same workloads, and prints Markdown tables."""

import argparse
import importlib
import inspect
import os

import jax

from benchmarks.workloads import load_dataset

SECTIONS = (
    *("steps", "variance", "curves", "convergence", "resampling", "likelihood"),
    *("error", "areas", "sweep", "waiting", "scaling"),
    *("bridge", "sequences", "integrals"),
)
MODULE_NAMES = {"waiting": "overhead", "bridge": "numpyro_losses"}  # Default: the section name.


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--data_dir", help="MNIST's original files (default: mnist_small)")
    parser.add_argument("--fashion_dir", help="Fashion-MNIST's files, for sections that use them")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Peers and subprocesses share a GPU.

    device = jax.devices()[0].device_kind
    print(f"{load_dataset(arguments.data_dir)}, on {device}, jax {jax.__version__}")
    for name in arguments.only:
        module = importlib.import_module(f"benchmarks.{MODULE_NAMES.get(name, name)}")
        print(f"\n## {name}\n\n{module.__doc__}")
        parameters = inspect.signature(module.run_benchmark).parameters
        module.run_benchmark(**{flag: getattr(arguments, flag) for flag in parameters})


if __name__ == "__main__":
    main()
