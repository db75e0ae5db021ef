from mcvae import objectives, runs, training


def test_aliases_from_earlier_releases_are_importable_but_not_exported():
    names = "DataConfig", "TrainConfig", "SavedRun", "train", "load_run", "open_run"
    aliases = {name: getattr(runs, name) for name in names}
    aliases |= {"Objective": objectives.ELBO, "Variables": objectives.Variables}
    for name, expected in aliases.items():
        namespace = {}
        exec(f"from mcvae.training import {name}", namespace)
        assert namespace[name] is getattr(training, name) is expected
        assert name not in training.__all__
    assert not hasattr(training, "Settings")
