from pathlib import Path

import pytest
from cli_helpers import read_metrics, read_summary, run_cli
from helpers import assert_trees_equal

from mcvae import runs

pytestmark = pytest.mark.usefixtures("empty_cwd")

RUN = Path("run")


def test_image_report_has_every_plot(digits, capsys):
    flags = f"--dataset={digits}", "--hidden=16", "--steps=30", "--validation=40", "--tensorboard"
    assert run_cli("--experiment=vae", *flags, f"--workdir={RUN}") == 0
    assert "step 30/30: validation_elbo" in capsys.readouterr().out
    assert "test_elbo" not in read_summary(RUN)
    expected_plots = {"reconstructions", "samples", "one_image", "latents", "traversals", "curves"}
    assert {path.stem for path in RUN.glob("*.png")} == expected_plots
    assert any(b"validation_elbo" in path.read_bytes() for path in RUN.glob("tensorboard/*"))


def test_table_report_escapes_column_names():
    rows = "".join(f"{i},{'' if i % 7 == 3 else 2 * i + 1}\n" for i in range(60))
    Path("table.csv").write_text("<script>a</script>,b\n" + rows)
    flags = "--dataset=table.csv", "--likelihood=gaussian", "--hidden=", "--batch_size=8"
    assert run_cli("--experiment=vae", *flags, "--steps=20", f"--workdir={RUN}") == 0
    page = (RUN / "report.html").read_text()
    assert "&lt;script&gt;a" in page
    assert "<script>" not in page


@pytest.mark.slow
def test_overfitting_run_stops_early_selects_its_best_step_and_resumes(noise_csv, capsys):
    flags = "--experiment=vae", f"--dataset={noise_csv}", "--likelihood=gaussian", "--nocross_fit"
    flags += "--hidden=64", "--log_every=50", "--learning_rate=1e-2", "--validation_fraction=0.3"
    resumed = Path("resumed")
    for workdir, steps in ((RUN, 5000), (resumed, 100), (resumed, 5000)):
        assert run_cli(*flags, f"--steps={steps}", f"--workdir={workdir}") == 0
    output, summary, rows = capsys.readouterr().out, read_summary(RUN), read_metrics(RUN)
    best_row = min(rows, key=lambda row: row["validation_nll"]["value"])
    assert summary["best_step"] == summary["last_step"] - 500 == best_row["step"]
    assert summary["validation_nll"] == best_row["validation_nll"]
    assert summary["test_elbo"]["value"] > -100
    for message in ("The model overfitted", "Column flat has 2209", "id (not modeled): id"):
        assert message in output
    state = runs.open_run(RUN).state
    assert state.step == best_row["step"]
    assert read_metrics(resumed) == rows
    assert_trees_equal(state, runs.open_run(resumed).state)


@pytest.mark.slow
def test_posterior_collapse_is_reported(noise_csv, capsys):
    flags = "--likelihood=gaussian", "--nocross_fit", "--hidden=4", "--latent_size=2", "--beta=100"
    flags += "--steps=300", "--learning_rate=3e-2", f"--workdir={RUN}"
    assert run_cli("--experiment=vae", f"--dataset={noise_csv}", *flags) == 0
    for text in (capsys.readouterr().out, (RUN / "report.html").read_text()):
        assert "The posterior has collapsed" in text
