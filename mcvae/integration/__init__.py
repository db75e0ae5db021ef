"""Monte Carlo integration over an interval or a box."""

from mcvae.integration.integrators import hit_or_miss, integrate

__all__ = ["hit_or_miss", "integrate"]
