"""The first release's own code, from this repository's history, which writes the data that later ones must open."""

import io
import subprocess
import tarfile
from pathlib import Path

from testbed.programs import installing

COMMIT = "0a6a07d"


def first_release() -> Path:
    """A folder for `PYTHONPATH`. Its dependencies are among ours."""
    with installing(f"release-{COMMIT}") as (folder, is_missing):
        if is_missing:
            command = ["git", "archive", COMMIT, "federation", "mq_backends"]
            archive = subprocess.run(
                command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, check=True
            ).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
    return folder
