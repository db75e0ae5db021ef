"""Measures the time and peak memory of function calls and processes."""

import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import jax
import numpy as np

ROUND_COUNT = 7
_SETTLE_SECONDS = 0.03  # Lets the previous function's threads stop busy-waiting.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def time_call(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_interleaved(functions, round_count=ROUND_COUNT):
    """Returns, by name, the seconds that each of `functions` takes in each round.

    The calls alternate, so that drift in the machine's speed affects all equally. An untimed
    warm-up round compiles them.
    """
    times = {name: [] for name in functions}
    for _ in range(round_count + 1):
        for name, function in functions.items():
            time.sleep(_SETTLE_SECONDS)
            times[name].append(time_call(function))
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def tune_learning_rate(score, rate):
    """Halves or doubles `rate` until `score(rate)` is at least the score at half and twice it."""
    for factor in (0.5, 2):
        while score(rate * factor) > score(rate):
            rate *= factor
    return rate


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def measure_process(*arguments):
    """Returns the wall time and peak memory of a new interpreter run with `arguments`.

    A child inherits its parent's peak memory, so a small intermediate process starts it.
    """
    command = [sys.executable, "-Sc", _MEASURE_SCRIPT, sys.executable, *arguments]
    return ResourceUsage(*map(float, subprocess.check_output(command).split()))


def measure_in_subprocess(function, *arguments):
    module, name = function.__module__, function.__name__
    return measure_process("-c", f"from {module} import {name}; {name}(*{arguments!r})")


def measure_launch(*flags, workdir=None):
    with tempfile.TemporaryDirectory() as directory:
        return measure_process("launch.py", *flags, f"--workdir={workdir or directory}")
