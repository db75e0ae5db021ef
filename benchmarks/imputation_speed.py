"""Times processes that impute 1,000 x 30 cells: python -m benchmarks.imputation_speed."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table_sizes import write_table

SCRIPTS = {
    "mcvae": "import mcvae; mcvae.Autoencoder().fit(frame).impute(frame)",
    "mcvae, twice": "import mcvae\nfor x in frame, 2 * frame: mcvae.Autoencoder().fit(x).impute(x)",
    "Extra trees": "from benchmarks.imputers import PEERS; PEERS['Extra trees'](frame)",
    "Extra trees, on every core": (
        "from benchmarks.imputers import create_extra_trees, impute_with_sklearn\n"
        "impute_with_sklearn(lambda: create_extra_trees(n_jobs=-1), frame)"
    ),
    "miceforest": "from benchmarks.imputers import PEERS; PEERS['miceforest'](frame)",
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_table(
            path := Path(directory, "table.csv"), int(sys.argv[1]) if sys.argv[1:] else 1000
        )
        for name, script in SCRIPTS.items():
            source = f"import sys, pandas; frame = pandas.read_csv(sys.argv[1])\n{script}"
            start = time.perf_counter()
            subprocess.run([sys.executable, "-W", "ignore", "-c", source, path], check=True)
            print(f"| {name} | {time.perf_counter() - start:.0f} s |", flush=True)
