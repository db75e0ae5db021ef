"""Adapters for NumPyro and Distrax distributions. Only this package reads their attributes."""
