"""Digests of the data, code and files that a run depends on, and trust in its code."""
