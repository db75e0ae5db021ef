"""Process time and peak memory on tables of 30 columns: python -m benchmarks.table_sizes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write_table(path, row_count):
    """Writes real, positive and count columns from five latent factors; 5% of cells are missing."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(5, 30)) / 3
    with path.open("w") as file:
        print(",".join(f"c{index}" for index in range(30)), file=file)
        for _ in range(row_count // 1000):
            x = rng.normal(size=(1000, 5)) @ weights + rng.normal(size=(1000, 30)) / 3
            x = np.hstack([x[:, :15], np.exp(x[:, 15:25]), rng.poisson(np.exp(x[:, 25:] + 1))])
            np.savetxt(file, np.where(rng.random(x.shape) < 0.05, np.nan, x), "%.7g", ",")


def print_usage(name, *arguments):
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    seconds = time.perf_counter() - start
    print(f"| {name} | {seconds:.0f} s | {usage.ru_maxrss / 1e6:.2f} GB |", flush=True)


if __name__ == "__main__":
    for row_count in map(int, sys.argv[1:] or (1000, 250_000)):
        with tempfile.TemporaryDirectory() as directory:
            write_table(path := Path(directory, "table.csv"), row_count)
            command = "launch.py", "--nocache", f"--dataset={path}"
            flags = "--experiment=vae", f"--workdir={directory}/run"
            print_usage(f"`vae`, {row_count:,} rows", *command, *flags)
            flags = (
                "--experiment=apply",
                f"--checkpoint={directory}/run",
                f"--workdir={directory}/out",
            )
            print_usage(f"`apply`, {row_count:,} rows", *command, *flags)
