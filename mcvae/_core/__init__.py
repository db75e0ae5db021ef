"""Errors, numerics, chunking and result types. This package imports no other part of mcvae."""
