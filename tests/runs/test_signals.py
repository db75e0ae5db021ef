"""Signals sent to a running command."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli_helpers import read_state, start_cli_process, wait_for_exit, wait_until
from helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seconds", [0.0, 0.4, 1.2, 2.5])
def test_early_sigint_exits_with_status_130(seconds, fast_flags, tmp_path):
    process = start_cli_process(*fast_flags, "--steps=1000000", f"--workdir={tmp_path}")
    wait_until(lambda: "jaxlib" in Path(f"/proc/{process.pid}/maps").read_text(), process)
    time.sleep(seconds)
    process.send_signal(signal.SIGINT)
    wait_for_exit(process, 130)


def test_second_sigint_interrupts_a_deferred_native_call():
    script = """
import ctypes, signal
from mcvae.runs import signals
signals.install_exit_handlers()
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
with signals.defer_signals():
    print(flush=True)
    ctypes.CDLL(None).sleep(200)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    time.sleep(1.5)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    wait_for_exit(process, 130)


def test_sigterm_to_one_host_saves_and_stops_both(fast_flags, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host_flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num_processes=2"
    flags = *fast_flags, *host_flags, "--steps=1000000", f"--workdir={tmp_path}"
    processes = [start_cli_process(*flags, f"--process_id={index}") for index in range(2)]
    try:
        wait_until(lambda: any(p.stat().st_size for p in tmp_path.glob("*.jsonl")), processes[0])
        processes[1].terminate()
        for process in processes:
            assert "Stopped" in wait_for_exit(process, 128 + signal.SIGTERM)
    finally:
        for process in processes:
            process.kill()
    assert read_state(tmp_path).step >= 5
