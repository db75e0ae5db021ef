"""The command line."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from mcvae import __version__
from mcvae._core.derivative_guards import unwrap_runtime_errors
from mcvae._core.errors import UsageError
from mcvae.runs import lifecycle, signals
from mcvae.runs.lifecycle import Job
from mcvae.runs.storage.directory import RunDirectory
from mcvae.training.devices import initialize_distributed

from .cli import flags, jobs, messages, process
from .support import cache
from .sweep.driver import run_sweep


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `arguments`. Exits with 1 after an error or a failed run, or 128 + a signal number."""
    command = None
    try:
        with signals.handle_signals(), messages.shorten_warnings(), unwrap_runtime_errors():
            process.add_cwd_to_import_path()
            command = flags.parse_command(sys.argv[1:] if arguments is None else arguments)
            launch = command.launch
            is_sweep = command.sweeps or launch.sweep_file or launch.executor != "local"
            if launch.version:
                print(f"mcvae {__version__}")
            elif is_sweep and not command.help:
                run_sweep(command)
            elif command.help or not command.flag_texts:
                print(flags.format_help(command.flag_texts.get("experiment")))
            else:
                _launch_job(command)
    except signals.SignalExit:
        print(signals.STOP_MESSAGE, file=sys.stderr)
        raise
    except Exception as error:
        if messages.is_bug(error) or (command and command.launch.traceback):
            raise
        print(f"error: {messages.format_error(error)}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        cache.clear_caches()


def _launch_job(command: flags.Command) -> None:
    launch = command.launch
    workdir = Path(launch.workdir or "").expanduser()
    job = Job(*jobs.parse_config(command.flag_texts, launch.workdir), workdir)
    if launch.coordinator:
        if not jobs.is_training(job):
            raise UsageError(f"--experiment={job.experiment} needs one process; omit --coordinator")
        initialize_distributed(launch.coordinator, launch.num_processes, launch.process_id)
    # Hosts must stop at the same point, or the others would block on the one that exited.
    with signals.defer_signals() if launch.coordinator else contextlib.nullcontext():
        # A compilation cache hit on only some hosts could block the others indefinitely.
        process.configure_jax(job.config.platform, launch.cache and not launch.coordinator)
        job = jobs.validate_job(job)
        _run_job(job if launch.workdir else jobs.assign_default_workdir(job), launch)


def _run_job(job: Job, launch: flags.LaunchOptions) -> None:
    is_first_host = jax.process_index() == 0
    if not launch.coordinator and job.get_cached_summary() is not None:
        print(f"{job.workdir} is already finished; choose another --workdir to run it again.")
        RunDirectory(job.workdir).warn_if_corrupt()
    elif launch.dry_run:
        print(f"Would run {job.experiment} in {job.workdir}")
        return
    else:
        jobs.execute_jobs([job], jax.devices(), verbose=is_first_host)
    if is_first_host and (summary := RunDirectory(job.workdir).read_json("summary.json")):
        lifecycle.raise_if_diverged(summary)
        for text in filter(None, (summary.get("answer"), summary.get("table"))):
            print(text)
        print(f"Report: {job.workdir / 'report.html'}")
