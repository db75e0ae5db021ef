"""Readers of array files, table files, image directories and named data sets."""
