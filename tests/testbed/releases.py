"""Earlier releases' own code, from this repository's history, which writes the data that later ones must open."""

import io
import subprocess
import tarfile
from pathlib import Path

from tests.testbed.programs import installing

COMMITS = {"0.1": "0a6a07d", "0.2": "3092fe6"}


def code_of(release: str) -> Path:
    """A folder for `PYTHONPATH`. Its dependencies are among ours."""
    with installing(f"release-{COMMITS[release]}") as (folder, is_missing):
        if is_missing:
            command = ["git", "archive", COMMITS[release], "federation", "mq_backends"]
            archive = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
    return folder
