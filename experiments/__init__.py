"""The experiments, their reports and the command line."""

# Distinguishes this package, named `experiments` in a clone, from a user's package of that name.
PART_OF_MCVAE = True
