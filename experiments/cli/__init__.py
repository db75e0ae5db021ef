"""Flags, jobs and messages of the command line."""
