"""Flips a bit in a run's file, or truncates one, 100 times: python -m benchmarks.damage.

After each fault, the run is opened, launched again as a finished run, and extended. Each operation
must give the expected results or report the fault.
"""

import collections
import contextlib
import io
import json
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import mcvae
from experiments.main import main as run_main

TRIAL_COUNT = 100
FLAGS = "--experiment=nvil", "--estimator=rloo", "--latent_size=8", "--log_every=10"


def launch_run(directory, steps):
    """Returns the exit status and standard error of a launch. Unexpected exceptions propagate."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            run_main([*FLAGS, "--eval_particles=0", f"--steps={steps}", f"--workdir={directory}"])
        except SystemExit as system_exit:
            return system_exit.code, stderr.getvalue()
    return 0, stderr.getvalue()


def read_results(directory):
    run = mcvae.runs.open_run(directory)
    elbo = json.loads((directory / "summary.json").read_text())["test_elbo"]
    rows = [row | {"seconds": 0} for row in run.metrics]
    return jax.tree.map(np.ndarray.tobytes, run.state), run.statistics.to_json(), rows, elbo


def run_trial(directory, expected):
    """Returns the outcome for a corrupted 40-step run. `expected` has results by step count."""
    with warnings.catch_warnings(record=True, action="always") as warning_records:
        try:
            is_equal = read_results(directory) == expected[40]
        except (mcvae.UsageError, json.JSONDecodeError, UnicodeDecodeError, KeyError):
            is_equal = False  # The last three come from `read_results` parsing summary.json.
    status, messages = launch_run(directory, 40)
    assert is_equal or warning_records or messages, "the results changed with no warning"
    assert "Traceback" not in messages, messages
    status, error_output = launch_run(directory, 50)
    if status:
        assert error_output.startswith("error: ") and error_output.count("\n") == 1, error_output
        return "refused, with the file named"
    assert read_results(directory) == expected[50]
    return "reported and recovered" if warning_records or messages else "no effect"


if __name__ == "__main__":
    rng, outcomes = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0), collections.Counter()
    warnings.simplefilter("ignore", mcvae.RunWarning)
    with tempfile.TemporaryDirectory() as root:
        original, extended = Path(root, "original"), Path(root, "extended")
        corrupted = Path(root, "corrupted")
        for directory, steps in ((original, 20), (original, 40), (extended, 50)):
            assert launch_run(directory, steps) == (0, "")
        expected = {40: read_results(original), 50: read_results(extended)}
        files = sorted(p for p in original.rglob("*") if p.is_file() and p.stat().st_size)
        for _ in range(TRIAL_COUNT):
            shutil.copytree(original, corrupted)
            path = corrupted / rng.choice(files).relative_to(original)
            content = bytearray(path.read_bytes())
            index = rng.randrange(len(content))
            content[index] ^= 1 << rng.randrange(8)
            path.write_bytes(content if rng.random() < 0.7 else content[:index])
            outcomes[run_trial(corrupted, expected)] += 1
            shutil.rmtree(corrupted)
    print(f"{TRIAL_COUNT} faults over {len(files)} files: {dict(outcomes)}")
