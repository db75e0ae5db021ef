"""Sends a run 30 SIGINTs, 0.1 to 5 s after it starts: python -m benchmarks.interrupts."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from mcvae import runs
from mcvae.runs.storage import checkpoints

SIGNAL_COUNT = 30


def start_run(directory):
    command = [sys.executable, "launch.py", "--experiment=nvil", "--steps=20000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, f"--workdir={directory}"], **pipes)


if __name__ == "__main__":
    latencies = []
    with tempfile.TemporaryDirectory() as root:
        interrupted, reference = Path(root, "interrupted"), Path(root, "reference")
        for delay in np.linspace(0.1, 5, SIGNAL_COUNT):
            with start_run(interrupted) as process:
                time.sleep(delay)
                process.send_signal(signal.SIGINT)
                signal_time = time.monotonic()
                output = process.communicate()[0]
            latencies.append(time.monotonic() - signal_time)
            assert process.returncode == 130 and "Traceback" not in output, (delay, output)
        last_step = max(checkpoints.list_saved_steps(interrupted), default=0)
        for directory in (interrupted, reference):
            with start_run(directory) as process:
                process.communicate()
            assert process.returncode == 0
        states = [runs.open_run(directory).state for directory in (interrupted, reference)]
        jax.tree.map(np.testing.assert_array_equal, *states)
    print(
        f"{SIGNAL_COUNT} SIGINTs up to step {last_step}: all exited with 130, after a median "
        f"of {np.median(latencies):.2f} s and at most {max(latencies):.1f} s. The states are equal."
    )
