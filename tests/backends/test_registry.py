import subprocess
import sys

import pytest

from mq_backends import RefusedError, find_backend
from mq_backends.local import LocalBackend


def test_an_installed_package_can_add_a_scheme(tmp_path, monkeypatch):
    (tmp_path / "pigeon-1.0.dist-info").mkdir()
    (tmp_path / "pigeon-1.0.dist-info/METADATA").write_text("Name: pigeon\nVersion: 1.0\n")
    (tmp_path / "pigeon-1.0.dist-info/entry_points.txt").write_text(
        "[fedbus.backends]\npigeon = mq_backends.local:LocalBackend\n"
    )
    with pytest.raises(RefusedError, match="no backend serves pigeon"):
        find_backend("pigeon")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_backend("pigeon") is LocalBackend


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    (tmp_path / "pigeon-1.0.dist-info").mkdir()
    (tmp_path / "pigeon-1.0.dist-info/entry_points.txt").write_text("[fedbus.backends]\npigeon = loft:Backend\n")
    (tmp_path / "pigeon-1.0.dist-info/METADATA").write_text("Name: pigeon\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RefusedError, match="pigeon:// needs loft, which is not installed"):
        find_backend("pigeon")


def test_drivers_and_heavy_libraries_are_imported_only_on_use():
    probe = "import sys, federation; print(sorted({'pika', 'pulsar', 'pandas', 'pyarrow', 'torch'} & {*sys.modules}))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"
