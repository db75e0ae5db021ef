import os
import socket

import pytest
from cli_helpers import (
    make_small_run_flags,
    read_state,
    read_summary,
    run_cli,
    start_cli_process,
    wait_for_exit,
)
from helpers import ROOT, assert_trees_close

pytestmark = pytest.mark.slow


def make_environment(count):
    return {
        **os.environ,
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}",
    }


@pytest.fixture(scope="module")
def reference_run(digits, tmp_path_factory):
    """The directory of a 50-step run on one device."""
    directory = tmp_path_factory.mktemp("reference")
    assert run_cli(*make_small_run_flags(digits), "--steps=50", f"--workdir={directory}") == 0
    return directory


def assert_same_result(directory, reference_run):
    assert read_state(reference_run).estimator_state.mean != 0
    assert_trees_close(read_state(directory), read_state(reference_run), 1e-4)
    for name in ("test_elbo", "test_nll"):
        assert read_summary(directory)[name] == pytest.approx(
            read_summary(reference_run)[name], rel=1e-4
        )


def test_four_devices_match_one_device(digits, reference_run, tmp_path):
    output = wait_for_exit(
        start_cli_process(
            *make_small_run_flags(digits),
            "--steps=50",
            f"--workdir={tmp_path}",
            env=make_environment(4),
        )
    )
    assert "on 4 x cpu" in output
    assert_same_result(tmp_path, reference_run)


def test_resuming_on_two_processes_matches_one_device(digits, reference_run, tmp_path):
    assert run_cli(*make_small_run_flags(digits), "--steps=10", f"--workdir={tmp_path}") == 0
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = (
        *make_small_run_flags(digits),
        "--steps=50",
        f"--workdir={tmp_path}",
        f"--coordinator=127.0.0.1:{port}",
        "--num_processes=2",
    )
    processes = [start_cli_process(*flags, f"--process_id={index}") for index in range(2)]
    try:
        assert "on 2 x cpu, resuming at step 10" in wait_for_exit(processes[0])
        assert "Report" not in wait_for_exit(processes[1])
    finally:
        processes[1].kill()
    assert_same_result(tmp_path, reference_run)


def test_multi_device_sweep_is_vmapped_and_continues_after_divergence(
    digits, reference_run, tmp_path
):
    sweep = "--sweep=seed=0,1", "--sweep=learning_rate=1e-3,1e38,2e-3"
    output = wait_for_exit(
        start_cli_process(
            *make_small_run_flags(digits),
            "--steps=50",
            *sweep,
            f"--workdir={tmp_path}",
            env=make_environment(2) | {"JAX_LOG_COMPILES": "1"},
        ),
        1,
    )
    assert "4 of 6 runs finished" in output
    assert output.count("Compiling jit(_run_block)") == 2
    assert_same_result(tmp_path / "learning_rate=1e-3,seed=0", reference_run)


def test_every_study_of_a_sweep_gets_one_device(tmp_path):
    flags = "--experiment=user_code:DEVICES", "--side=2", "--sweep=seed=0,1,2,3"
    wait_for_exit(
        start_cli_process(
            *flags, f"--workdir={tmp_path}", env=make_environment(4), cwd=ROOT / "tests"
        )
    )
    summaries = [read_summary(directory) for directory in tmp_path.glob("seed=*")]
    assert sorted((x["first"], x["devices"]) for x in summaries) == [(n, 1) for n in range(4)]


def test_unavailable_platform_exits_with_error(tmp_path):
    output = wait_for_exit(start_cli_process("--experiment=vae", "--platform=tpu", cwd=tmp_path), 1)
    assert output == "error: --platform=tpu: JAX finds no such device; install JAX's build for it\n"
    assert not list(tmp_path.iterdir())
