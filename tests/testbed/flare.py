"""An environment with NVIDIA FLARE, for the benchmarks."""

import subprocess
import sys
from pathlib import Path

from tests.testbed.programs import installing


def flare_python() -> Path:
    with installing("flare") as (folder, is_missing):
        python = folder / "bin" / "python"
        if is_missing:
            subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
            subprocess.run([str(python), "-m", "pip", "install", "-q", "nvflare==2.9.*"], check=True)
    return python
