"""Runs the command line, in this process or in its own."""

import json
import subprocess
import sys
import time

from helpers import ROOT

from experiments.main import main as run_main
from mcvae import training
from mcvae.runs.storage.directory import RunDirectory


def make_small_run_flags(digits):
    """The flags of a quick NVIL run."""
    return [
        "--experiment=nvil",
        f"--dataset={digits}",
        "--latent_size=6",
        "--batch_size=16",
        "--eval_particles=8",
        "--log_every=25",
        "--validation_fraction=0",
    ]


def run_cli(*flags):
    """Returns the exit status."""
    try:
        run_main(["--nocache", *map(str, flags)])
    except SystemExit as stop:
        return stop.code
    return 0


def start_cli_process(*flags, prefix=(), **options):
    command = [*prefix, sys.executable, str(ROOT / "launch.py"), *map(str, flags)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for_exit(process, expected_status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == expected_status, output
    assert "Traceback" not in output and "leaked" not in output, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not (result := condition()):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(process.communicate()[0])
        time.sleep(0.01)
    return result


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_state(directory):
    return training.open_run(directory).state


def read_metrics(directory):
    """The rows without their times."""
    return [{**row, "seconds": None} for row in RunDirectory(directory).read_metrics()]


def snapshot_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }
