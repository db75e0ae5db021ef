"""Tests spend most of their time compiling, so they lower XLA's optimization and share a cache."""

import gc
import os
from pathlib import Path

os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).with_name(".pytest_cache") / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each launch would compile mcvae's source.
gc.set_threshold(200_000)  # JAX's caches grow to gigabytes, which each collection would walk.

# The key that signs the tests' runs stays out of the home directory.
os.environ["XDG_DATA_HOME"] = str(Path(__file__).with_name(".pytest_cache") / "data")

# On a GPU the tests share its memory, and expect full float32 products that repeat exactly.
_FLAGS = [os.environ.get("XLA_FLAGS", ""), "--xla_gpu_deterministic_ops=true"]
os.environ["XLA_FLAGS"] = " ".join(_FLAGS).strip()
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if Path("/dev/nvidiactl").exists():
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
