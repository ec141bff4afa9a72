"""Sums under torch, which is where numpy, msgspec and cryptography are at their oldest too."""

import pytest

from tests.codec.test_oldest_libraries import run_there


@pytest.mark.timeout(1800)  # The first run installs the environment.
def test_the_sums_of_tensors_pass_there():
    summary = run_there("-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", "tests/torch_sums.py")
    assert b"skipped" not in summary.splitlines()[-1]
