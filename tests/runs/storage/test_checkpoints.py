"""Corrupt checkpoints, and unusual directory names."""

import asyncio
import dataclasses
import gc
import os
import random
import re
import shutil
import warnings

import numpy as np
import pytest
from cli_helpers import read_metrics, read_state, run_cli, snapshot_files
from helpers import assert_trees_equal

from mcvae.runs.storage import checkpoints


def flip_bit(path, position=0.5):
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= 1
    path.write_bytes(content)


def list_array_files(checkpoint):
    """Returns the data files, whose number depends on the timing of the save."""
    return list(checkpoint.glob("default/**/d/*"))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_corruption_is_harmless_or_falls_back_with_one_warning(
    run_copy, finished_state, caplog, capfd
):
    files, rng, fallback_count = snapshot_files(run_copy / "checkpoints/20"), random.Random(0), 0
    for path in sorted(files) * 3:
        flip_bit(path, rng.random()) if rng.random() < 0.7 else path.write_bytes(files[path][:-9])
        with warnings.catch_warnings(record=True, action="always") as emitted:
            state = checkpoints.restore_checkpoint(run_copy, finished_state).state
        if emitted:
            (warning,) = emitted
            assert "using step 10" in str(warning.message) and state.step == 10
            fallback_count += 1
        else:
            assert_trees_equal(state, finished_state)
        path.write_bytes(files[path])
    assert fallback_count > 5
    gc.collect()  # An abandoned asyncio task logs its error when it is collected.
    assert not caplog.records and not capfd.readouterr().err


def test_substituted_arrays_fail_the_checksum(run_copy, finished_state):
    shutil.rmtree(run_copy / "checkpoints/20/default")
    shutil.copytree(run_copy / "checkpoints/10/default", run_copy / "checkpoints/20/default")
    with pytest.warns(match="checkpoints/20: its checksum differs; using step 10"):
        checkpoints.restore_checkpoint(run_copy, finished_state)


def test_run_resumes_from_the_older_checkpoint_and_deletes_nothing_else(
    fast_flags, finished_run, finished_state, run_copy, capsys
):
    for path in list_array_files(run_copy / "checkpoints/20"):
        flip_bit(path)
    (run_copy / "summary.json").unlink()
    for name in ("best.old", "007"):
        shutil.copytree(run_copy / "checkpoints/10", run_copy / "checkpoints" / name)
    assert run_cli(*fast_flags, "--steps=20", f"--workdir={run_copy}") == 0
    assert re.search("checkpoints/20: .*; using step 10", capsys.readouterr().err)
    assert_trees_equal(read_state(run_copy), finished_state)
    assert read_metrics(run_copy) == read_metrics(finished_run)

    (run_copy / "checkpoints/10/_CHECKPOINT_METADATA").write_text("{")
    next_state = dataclasses.replace(finished_state, step=np.int32(21))
    checkpoints.save_checkpoint(run_copy, checkpoints.Checkpoint(next_state, {}))
    names = {path.name for path in (run_copy / "checkpoints").iterdir()}
    assert names >= {"007", "best.old", "20.damaged-1", "20", "21"} and "10" not in names


def test_no_valid_checkpoint_overwrites_nothing(fast_flags, run_copy, capsys):
    for step in ("10", "20"):
        for path in list_array_files(run_copy / "checkpoints" / step):
            path.write_bytes(b"")
    before = snapshot_files(run_copy / "checkpoints"), read_metrics(run_copy)
    assert run_cli(*fast_flags, "--steps=30", f"--workdir={run_copy}") == 1
    assert "cannot read the checkpoint" in capsys.readouterr().err
    assert (snapshot_files(run_copy / "checkpoints"), read_metrics(run_copy)) == before


def test_unreadable_checkpoint_is_not_quarantined(run_copy, finished_state, monkeypatch):
    # Simulated, since file permissions do not apply to root.
    (unreadable := run_copy / "checkpoints/20/_CHECKPOINT_METADATA").write_text("")
    monkeypatch.setattr(os, "access", lambda path, mode: path != unreadable)
    with pytest.raises(PermissionError, match="checkpoints/20"):
        checkpoints.restore_checkpoint(run_copy, finished_state, quarantine=True)
    assert checkpoints.list_saved_steps(run_copy) == [10, 20]


def test_checkpoint_restores_inside_a_running_event_loop(finished_run, finished_state):
    async def restore_state():  # A notebook runs its cells in an event loop.
        return checkpoints.restore_checkpoint(finished_run, finished_state).state

    assert_trees_equal(asyncio.run(restore_state()), finished_state)


@pytest.mark.parametrize("name", ["run[1]", "a b%20#?*"])
def test_directory_name_may_contain_special_characters(name, finished_state, tmp_path):
    (directory := tmp_path / name).mkdir()
    checkpoint = checkpoints.Checkpoint(finished_state, {"seconds": 0, "since_row": {}})
    checkpoints.save_checkpoint(directory, checkpoint)
    assert_trees_equal(
        checkpoints.restore_checkpoint(directory, finished_state).state, finished_state
    )
