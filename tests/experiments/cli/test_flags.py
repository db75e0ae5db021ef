import pytest
from cli_helpers import run_cli

import mcvae
from experiments.cli.flags import format_help, parse_command
from experiments.cli.registry import EXPERIMENTS

pytestmark = pytest.mark.usefixtures("empty_cwd")


def test_empty_command_lists_the_experiments(capsys):
    assert run_cli() == 0
    output = capsys.readouterr().out
    assert all(f"\n  {name} " in output for name in EXPERIMENTS)


def test_help_lists_the_flags_and_defaults_of_one_experiment(capsys):
    assert run_cli("--experiment=nvil", "--help") == 0
    output = capsys.readouterr().out
    assert "--latent_size=200\n" in output
    assert "--integrand" not in output
    assert all(name in output.split() for name in (*mcvae.ESTIMATORS, *mcvae.samplers.SAMPLERS))
    assert "--hidden=256,256" in format_help("vae")


def test_misspelled_flag_gets_a_suggestion(capsys):
    assert run_cli("--experiment=vae", "--estimater=stl") == 1
    assert "no flag --estimater; did you mean --estimator?" in capsys.readouterr().err


def test_local_flagfile_shadows_a_bundled_one(tmp_path):
    assert parse_command(["--flagfile=burda_iwae_k50"]).flag_texts["num_particles"] == "50"
    (tmp_path / "burda_iwae_k50").write_text("--num_particles=7")
    assert parse_command(["--flagfile=burda_iwae_k50"]).flag_texts["num_particles"] == "7"


def test_later_flags_override_a_flagfile(tmp_path, capsys):
    (tmp_path / "a.flags").write_text("# A comment.\n--experiment=nvil\n--steps=0\n--workdir=out\n")
    assert run_cli("--flagfile=a.flags", "--steps=5", "--dry_run") == 0
    assert capsys.readouterr().out == "Would run nvil in out\n"
