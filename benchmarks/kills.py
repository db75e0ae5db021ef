"""Kills a run 20 times, then compares it with an uninterrupted one: python -m benchmarks.kills."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from mcvae import runs

KILL_COUNT = 20


def start_run(directory, *flags):
    command = [sys.executable, "launch.py", "--experiment=nvil", "--steps=6000", "--log_every=50"]
    return subprocess.Popen([*command, f"--workdir={directory}", *flags], stdout=subprocess.PIPE)


if __name__ == "__main__":
    rng, partial_save_count = random.Random(0), 0
    with tempfile.TemporaryDirectory() as root:
        killed, reference = Path(root, "killed"), Path(root, "reference")
        for index in range(KILL_COUNT):
            with start_run(killed, "--checkpoint_seconds=0") as process:
                for _ in range(index % 4 and 1 + index % 2 * 2):  # Some kills occur in startup.
                    process.stdout.readline()
                time.sleep(rng.uniform(0, 0.6 if index % 4 else 4))
                assert process.poll() is None, "the run exited before SIGKILL"
                process.kill()
            partial_save_count += any(killed.glob("checkpoints/*tmp*"))
        last_step = runs.open_run(killed).state.step
        for directory in (killed, reference):
            with start_run(directory) as process:
                process.communicate()
            assert process.returncode == 0
        saved_runs = [runs.open_run(directory) for directory in (killed, reference)]
        jax.tree.map(np.testing.assert_array_equal, *(run.state for run in saved_runs))
        rows = [[row | {"seconds": 0} for row in run.metrics] for run in saved_runs]
        assert rows[0] == rows[1]
    print(
        f"{KILL_COUNT} kills up to step {last_step}, {partial_save_count} during a save: "
        f"the state and {len(rows[0])} rows of metrics are equal"
    )
