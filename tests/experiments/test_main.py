import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from cli_helpers import (
    make_small_run_flags,
    read_summary,
    run_cli,
    start_cli_process,
    wait_for_exit,
)
from helpers import ROOT

import mcvae

pytestmark = pytest.mark.usefixtures("empty_cwd")


def test_version_flag_prints_the_version(capsys):
    assert run_cli("--version") == 0
    assert capsys.readouterr().out == f"mcvae {mcvae.__version__}\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--experiment=nope", "or one of hit_or_miss"),
        ("--steps=3", "--experiment must be"),
        ("--experiment=vae --stepz=3", "stepz"),
        ("--experiment=vae steps", "unexpected argument"),
        ("--experiment=vae --integrand=sine", "does not use --integrand"),
        ("--experiment=vae --steps=many", "--steps takes integers"),
        ("--experiment=vae --steps=0", "--steps must be at least 1"),
        ("--experiment=vae --learning_rate=nan", "must be finite"),
        ("--experiment=vae --hidden=10,-1", "--hidden must be at least 1"),
        ("--experiment=vae --latent=binary", "one of gaussian"),
        ("--experiment=vae --latent=bernoulli", "use rloo or nvil"),
        ("--experiment=vae --batch_size=5001", "exceeds the 5000"),
        ("--experiment=vae --num_particles=5", "is for bounds"),
        ("--experiment=vae --estimator=nope", "--estimator must be"),
        ("--experiment=vae --estimator=os:getcwd", "must be declared"),
        ("--experiment=vae --estimator=nope:x", "cannot load"),
        ("--experiment=vae --estimator=closed_form", "needs the gaussian likelihood"),
        ("--experiment=vae --estimator_options=heat=2", "heat"),
        ("--experiment=vae --dataset=absent.csv", "absent.csv"),
        ("--experiment=vae --dataset=mnist --data_dir=absent", "is not a directory"),
        ("--experiment=vae --flagfile=absent.flags", "absent.flags"),
        (
            "--experiment=vae --encoder=examples.mixed_latents:Encoder --latent_size=3",
            "--latent_size has no effect",
        ),
        ("--experiment=nvil --estimator=exact", "max_support"),
        ("--experiment=nvil --estimator=rodeo --latent_size=4,4", "a Chain"),
        ("--experiment=hit_or_miss --c=1", "above the bound c=1"),
        ("--experiment=hit_or_miss --integrand=user_code:ramp", "needs --a, --b and --c"),
        (
            "--experiment=hit_or_miss --integrand=user_code:numpy_ramp --a=0 --b=1 --c=1",
            "jax.numpy",
        ),
        ("--experiment=compare --estimators=pathwise", "cannot handle bernoulli"),
        ("--experiment=evaluate --checkpoint=absent", "not a run directory"),
        ("--experiment=vae --sweep=seed", "name=a,b,c"),
        ("--experiment=vae --sweep=seed=0,00", "are the same run"),
        ("--experiment=vae --sweep=seed=0 --sweep=seed=1", "swept twice"),
        (
            "--experiment=vae --sweep=estimator=pathwise,arm",
            "estimator=arm: arm cannot handle normal",
        ),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(flags, message, capsys, tmp_path):
    assert run_cli(*flags.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert message in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_workdir_with_other_files_is_rejected(tmp_path, capsys):
    (tmp_path / "thesis.tex").write_text("text")
    assert run_cli("--experiment=vae", "--workdir=.") == 1
    assert "holds other files" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.slow
def test_terminal_shows_a_progress_bar_with_an_eta(digits):
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    flags = *make_small_run_flags(digits), "--steps=50", "--estimator=rloo"
    command = [sys.executable, ROOT / "launch.py", *flags]
    stdout = subprocess.check_output(command, stderr=terminal_fd, text=True)
    terminal_output = os.read(controller_fd, 2**16).decode()
    assert "50/50 [" in terminal_output
    assert "<00:00" in terminal_output
    assert "step 50/50" not in stdout


@pytest.mark.slow
def test_launch_is_quiet_and_independent_of_the_cache_and_the_default_prng(digits):
    environment = {
        name: x for name, x in os.environ.items() if not name.startswith(("JAX_COMP", "JAX_PERS"))
    }
    variants = {"cold": {}, "warm": {}, "rbg": {"JAX_DEFAULT_PRNG_IMPL": "rbg"}}
    for name, variables in variants.items():
        flags = *make_small_run_flags(digits), "--steps=25", f"--workdir={name}"
        output = wait_for_exit(start_cli_process(*flags, env=environment | variables))
        assert len(output) < 1000, output
        assert read_summary(Path(name))["test_elbo"] == read_summary(Path("cold"))["test_elbo"]
