from cli_helpers import run_cli

from experiments.sweep.plan import format_directory_name


def test_dry_run_lists_the_product_of_a_file_and_a_grid(empty_cwd, tmp_path, capsys):
    (tmp_path / "runs.txt").write_text("# models\n--hidden=8,8 --learning_rate=1e-2\n\n--hidden=\n")
    flags = "--sweep_file=runs.txt", "--sweep=seed=0,1", "--workdir=out"
    assert run_cli("--experiment=vae", *flags, "--dry_run") == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  hidden=8,8,learning_rate=1e-2,seed=0: to do",
        "  hidden=8,8,learning_rate=1e-2,seed=1: to do",
        "  hidden=,seed=0: to do",
        "  hidden=,seed=1: to do",
    ]
    assert not (tmp_path / "out").exists()


def test_option_that_a_swept_estimator_lacks_is_a_one_line_error(digits, tmp_path, capsys):
    flags = "--experiment=nvil", f"--dataset={digits}", "--estimator_options=temperature=0.5"
    assert run_cli(*flags, "--sweep=estimator=gumbel_softmax,rloo", f"--workdir={tmp_path}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "rloo has no option 'temperature'" in line and "--sweep_file" in line


def test_escaped_directory_names_are_distinct_and_have_no_separator():
    names = {format_directory_name({"dataset": path}) for path in ("../a b.csv", "../a_b.csv")}
    assert len(names) == 2
    assert not any("/" in name for name in names)
