"""An environment in which FATE 2.2 runs, apart from ours because it holds numpy below 2."""

import os
import subprocess
import zlib
from pathlib import Path

from tests.testbed.programs import conda_forge, installing

# conda-forge's PyTorch has no CUDA in it, and needs conda-forge's pyarrow beside it.
_CONDA = "python=3.11 pip pytorch-cpu numpy<2 pandas<2.3 scikit-learn<1.6 pyarrow<22"
_PIP = (
    "numpy<2 lmdb==1.4.1 pydantic==1.10.12 ruamel.yaml<0.18 pika<2 transformers==4.37.2 accelerate==0.27.2 "
    "beautifultable click cloudpickle mmh3 omegaconf opentelemetry-api opentelemetry-sdk requests rich safetensors"
)
# Ours at their floors; FATE pins this cloudpickle. The environment has numpy and pyarrow.
_FEDBUS_PIP = (
    "blake3==1.0.0 clevercsv==0.8.0 click==8.1.0 cloudpickle==2.1.0 crc32c==2.7 cryptography==42.0.0 "
    "greenlet==3.0.0 httptools==0.6.0 msgspec==0.19.0 pika==1.5.1 pulsar-client==3.9.0 PyNaCl==1.5.0 PyYAML==6.0 "
    "rich==13.0.0 zstandard==0.22.0"
)
_TEST_PIP = "hypothesis pytest pytest-timeout"


def fate_python() -> Path:
    python = conda_forge("fate", *_CONDA.split()) / "python"
    with installing("fate-packages") as (_, is_missing):
        if is_missing:
            install = [str(python), "-m", "pip", "install", "-q"]
            subprocess.run([*install, *_PIP.split()], check=True)
            # Without its own pins, so that pip leaves the conda-forge builds alone.
            subprocess.run([*install, "--no-deps", "pyfate==2.2.0", "fate-utils"], check=True)
    return python


def fedbus_dependencies() -> Path:
    """A folder for `fate_python`'s path, with which it can run fedbus and pytest."""
    python = fate_python()
    with installing(f"fate-fedbus-{zlib.crc32(_FEDBUS_PIP.encode()):x}") as (folder, is_missing):
        if is_missing:
            install = [str(python), "-m", "pip", "install", "-q", "--upgrade", "--target", str(folder)]
            subprocess.run([*install, *_FEDBUS_PIP.split(), *_TEST_PIP.split()], check=True)
    return folder


def fedbus_environment() -> dict[str, str]:
    """The variables under which `fate_python` imports this checkout."""
    folders = [Path(__file__).parents[2], fedbus_dependencies()]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


if __name__ == "__main__":
    fedbus_dependencies()
