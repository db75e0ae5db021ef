from types import SimpleNamespace

from cli_helpers import run_cli

from experiments.sweep import results, tables
from mcvae import runs


def test_results_have_one_row_per_group_of_seeds(thread_workers, tmp_path, capsys):
    flags = "--experiment=user_code:SQUARE", "--sweep=seed=0,1", f"--workdir={tmp_path}"
    assert run_cli(*flags, "--sweep=side=2") == run_cli(*flags, "--sweep=side=3") == 0
    assert "4 of 4 runs finished" in capsys.readouterr().out
    header, _, *rows = (tmp_path / "results.md").read_text().splitlines()[:4]
    assert header == "| side | seeds | area | failed |"
    assert [row[:11] for row in rows] == ["| 2 | 2 | 4", "| 3 | 2 | 9"]


def test_best_group_is_selected_on_validation_data_only():
    job = SimpleNamespace(inputs={"data": "digest"}, config=runs.TrainConfig())

    def describe_best(**summaries):
        groups = {
            (name,): [SimpleNamespace(error=None, job=job, summary=summary)]
            for name, summary in summaries.items()
        }
        return results._describe_best_group(["model"], groups)

    a, b = {"validation_nll": 2.0, "test_nll": 1.0}, {"validation_nll": 1.0, "test_nll": 2.0}
    assert describe_best(a=a, b=b) == " By validation_nll, the best is model=b."
    assert describe_best(a={"test_nll": 1.0}, b={"test_nll": 2.0}) == ""


def test_tables_escape_user_text():
    table = [["name", "value"], ["=cmd|x_y%<b>", "-1.5 +/- 0.2"], ["-2e-3", -4.0]]
    csv_rows = ["'=cmd|x_y%<b>,'-1.5 +/- 0.2", "-2e-3,-4.0"]
    markdown_row = "| =cmd\\|x_y%\\<b\\> | -1.5 \u00b1 0.2 |"
    latex_row = r"=cmd\textbar{}x\_y\%\textless{}b\textgreater{} & $-$1.5 $\pm$ 0.2 \\"
    assert tables.format_csv(table).splitlines()[1:] == csv_rows
    assert tables.format_markdown(table).splitlines()[2] == markdown_row
    assert latex_row in tables.format_latex(table)
