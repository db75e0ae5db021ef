"""The settings of a training run. Each config class is beside the builder that reads it."""
