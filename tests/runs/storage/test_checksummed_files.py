"""Atomic writes, and corrupt files of a run."""

import pytest
from cli_helpers import read_summary, run_cli

import mcvae
from mcvae import runs
from mcvae.runs.storage.checksummed_files import ChecksummedFiles


def flip_bit(path, position=0.5):
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["config.json", "data.json", "metrics.jsonl"])
@pytest.mark.parametrize("truncate", [False, True])
def test_corrupt_file_is_named_in_the_error(name, truncate, run_copy):
    lines = (run_copy / name).read_text().splitlines(keepends=True)
    (run_copy / name).write_text("".join(lines[:-1])) if truncate else flip_bit(run_copy / name)
    with pytest.raises(mcvae.UsageError, match=f"{name} is corrupt"):
        runs.open_run(run_copy)


def test_corrupt_summary_is_rewritten_and_missing_rows_are_reported(
    fast_flags, finished_run, run_copy, capsys
):
    flip_bit(run_copy / "summary.json")
    (run_copy / "metrics.jsonl").unlink()
    assert run_cli(*fast_flags, "--steps=20", f"--workdir={run_copy}") == 0
    stderr = capsys.readouterr().err
    assert "summary.json is corrupt" in stderr and "metrics.jsonl lacks 4 rows" in stderr
    assert read_summary(run_copy)["test_elbo"] == read_summary(finished_run)["test_elbo"]


def test_interrupted_write_leaves_the_old_or_the_new_content(tmp_path, monkeypatch):
    write_synced = ChecksummedFiles._write_synced
    for write_count in range(5):
        (files := ChecksummedFiles(tmp_path / str(write_count))).path.mkdir()
        files.write("rows", "old\n")
        remaining = iter(range(write_count))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(
                ChecksummedFiles,
                "_write_synced",
                lambda *a, remaining=remaining: (next(remaining), write_synced(*a)),
            )
            files.write("rows", "new\n")
            files.append("rows", "more\n")
        assert files.read("rows") == (b"old\n" if write_count < 2 else b"new\n")
