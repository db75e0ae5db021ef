"""The errors of runs that are too large, diverge, or cannot start."""

import os
import socket
from pathlib import Path

import jax
import pytest
from cli_helpers import (
    run_cli,
    start_cli_process,
    wait_for_exit,
)

import mcvae
from mcvae.training import devices, memory


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hidden=1000000", "exceeds the limit of 6.0 GiB"),
        ("--num_samples=10000000", "exceeds the limit of 6.0 GiB"),
        ("--latent_size=100000000", "exceeds the limit of 6.0 GiB"),
        ("--eval_particles=10000000000", "at most 10,000,000"),
    ],
)
def test_excessive_size_is_rejected_before_compilation(flag, message, monkeypatch, capsys):
    monkeypatch.setattr(memory.resource, "getrlimit", lambda kind: (6 * 2**30, -1))
    with jax.log_compiles():
        assert run_cli("--experiment=vae", flag, "--dry_run") == 1
    assert message in (error := capsys.readouterr().err)
    assert error.count("\n") == 1


@pytest.mark.slow
def test_file_size_limit_is_reported_without_a_traceback(fast_flags, tmp_path):
    ulimit_prefix = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh"]
    flags = *fast_flags, "--steps=5", "--latent_size=2000", "--nocache", f"--workdir={tmp_path}"
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_COMP")}
    output = wait_for_exit(start_cli_process(*flags, prefix=ulimit_prefix, env=environment), 1)
    assert "could not save step 5" in output and "File too large" in output
    assert not list(tmp_path.glob("checkpoints/*"))


def test_device_failure_reports_the_jax_message(monkeypatch):
    def raise_error(platform):
        raise RuntimeError("Unable to initialize backend 'cuda': CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(jax, "devices", raise_error)
    with pytest.raises(mcvae.UsageError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        devices.select_platform(None)


def test_loopback_coordinator_is_rejected(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    monkeypatch.setattr(socket, "gethostbyname", lambda host: "127.0.1.1")
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it joined"))
    with pytest.raises(mcvae.UsageError, match="other hosts could not reach it"):
        devices.initialize_distributed("first:8476", 2, 0)


def test_usage_error_reports_the_line_of_user_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad_count.py").write_text("import mcvae\ndef f(x):\n    return mcvae.Chain(x)\n")
    Path("bad_import.py").write_text("import not_installed\n")
    flags = "--experiment=hit_or_miss", "--a=0", "--b=1", "--c=1"
    assert run_cli(*flags, "--integrand=bad_count:f") == 1
    assert capsys.readouterr().err.endswith("bad_count.py:3)\n")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        run_cli(*flags, "--integrand=bad_import:f")


@pytest.mark.slow
def test_divergence_error_names_the_step(digits, tmp_path, capsys):
    flags = (
        "--experiment=vae",
        f"--dataset={digits}",
        "--hidden=8",
        "--learning_rate=1e30",
        f"--workdir={tmp_path}",
    )
    for _ in range(2):
        assert run_cli(*flags) == 1
        assert "diverged at step 2" in capsys.readouterr().err
