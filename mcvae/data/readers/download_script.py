"""Downloads checksummed files of one data set. Run it with the arguments NAME DIRECTORY FILE...

It first prints their base URL, which the environment variable MCVAE_MIRROR overrides.
"""

import os
import shutil
import sys
import threading
from pathlib import Path


def main(name: str, directory: str, *files: str) -> None:
    threading.Thread(target=_exit_with_parent, args=(directory,), daemon=True).start()
    import tensorflow_datasets as tfds

    infos = tfds.builder_cls(name).url_infos
    base_url = os.environ.get("MCVAE_MIRROR", next(iter(infos)).rpartition("/")[0]).rstrip("/")
    print(base_url, flush=True)
    infos = {f"{base_url}/{x.filename}": x for x in infos.values() if x.filename in files}
    manager = tfds.download.DownloadManager(
        download_dir=directory, url_infos=infos, force_checksums_validation=True
    )
    for url, info in infos.items():
        try:
            Path(manager.download(url)).replace(Path(directory, info.filename))
        except tfds.download.download_manager.NonMatchingChecksumError:
            sys.exit(f"{info.filename} has the wrong checksum")


def _exit_with_parent(directory: str) -> None:
    os.read(0, 1)  # The parent holds the other end open, and never writes.
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
