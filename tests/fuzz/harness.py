"""`python -m tests.fuzz.harness TARGET PATH [libFuzzer options]` fuzzes from a corpus folder, or replays one input."""

import importlib
import sys
import warnings
from pathlib import Path

import atheris


def main(name: str, path: str, *options: str) -> None:
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["federation"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
        seeds = list(target.seeds())  # Within the block, since the codec imports its libraries on use.
    if Path(path).is_dir():
        for number, seed in enumerate(seeds):
            Path(path, f"seed-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], path, *options], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
