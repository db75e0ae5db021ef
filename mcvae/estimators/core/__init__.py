"""Code shared by all estimators: declarations, checks of `f`, sampling and surrogate terms."""
