"""Packages import only from those below them, and the top level exports what it means to keep."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import federation
from federation.protocol.scheduling import SMALL_MESSAGE_BYTES
from mq_backends.base import PROMPT_BYTES

ROOT = Path(__file__).parents[1]

PACKAGES = (
    "errors party progress arguments wire codec config protocol staging engines tables files audit runtime base "
    "connection asynchronous testing"
)
LAYERS = ["mq_backends", *(f"federation.{name}" for name in PACKAGES.split())]
LAYERS += ["federation", "federation.integrations", "federation.demo", "federation.cli"]


def layer_of(module):
    parts = module.split(".")
    return ".".join(parts[:2]) if parts[0] == "federation" else parts[0]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    upward = set()
    for file in [*ROOT.glob("federation/**/*.py"), *ROOT.glob("mq_backends/**/*.py")]:
        name = file.relative_to(ROOT)
        own = LAYERS.index(layer_of(".".join(name.with_suffix("").parts).removesuffix(".__init__")))
        upward |= {(str(name), layer) for layer in map(layer_of, imports_of(file)) if layer in LAYERS[own + 1 :]}
    assert upward == set()


@pytest.mark.parametrize("package", ["wire", "protocol"])
def test_the_wire_and_the_protocol_have_no_threads_clock_or_files(package):
    used = {module.partition(".")[0] for file in ROOT.glob(f"federation/{package}/*.py") for module in imports_of(file)}
    assert not used & {"threading", "asyncio", "time", "datetime", "os", "pathlib", "socket", "sqlite3", "mq_backends"}


def test_only_its_integration_imports_spark():
    for file in set(ROOT.glob("federation/**/*.py")) - set(ROOT.glob("federation/integrations/spark/*.py")):
        assert not [module for module in imports_of(file) if "spark" in module], file


def test_a_small_message_is_one_that_backends_take_promptly():
    assert SMALL_MESSAGE_BYTES <= PROMPT_BYTES


def test_drivers_and_large_libraries_are_imported_only_on_use():
    script = "import sys; from federation import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert "federation.connection" in loaded
    assert not loaded & {"pika", "pulsar", "pandas", "pyarrow", "torch", "pyspark", "scipy"}


def test_the_exports_are_the_documented_ones():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in federation.__all__ if f"`{name}" not in page or not getattr(federation, name)] == []
