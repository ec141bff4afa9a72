"""Samples of all that each release stores, which every later one must open. Their keys guard nothing.

`python -m tests.golden` writes those of this release, with the `make_` modules. A released sample never changes.
"""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def each_sample(kind):
    """Runs a test with a copy of each release's sample of this kind, as its `sample`."""
    folders = sorted(FOLDER.glob(f"release-*/{kind}*"))
    assert folders, kind
    return pytest.mark.parametrize("sample", folders, ids=lambda each: f"{each.parent.name}-{each.name}", indirect=True)
