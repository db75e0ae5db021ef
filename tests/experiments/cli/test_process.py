from experiments.cli import process


def test_cache_writable_by_other_users_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert process._create_cache().stat().st_mode & 0o777 == 0o700
    (tmp_path / "mcvae").chmod(0o777)
    assert process._create_cache() is None
