"""The run directory: its files, checkpoints and format migrations."""
