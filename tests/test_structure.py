"""Packages import only from those below them, and the top level exports what it means to keep."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from types import SimpleNamespace

import pytest

import federation
from federation.config import load_config
from federation.protocol.clock import Clock
from federation.protocol.core import Core
from federation.protocol.effects import Commit
from federation.protocol.send.messages import SMALL_MESSAGE_BYTES
from federation.wire.frames import MAX_MESSAGE_BYTES
from mq_backends.base import PROMPT_BYTES
from mq_backends.https import protocol

ROOT = Path(__file__).parents[1]

PACKAGES = (
    "captions errors party progress arguments wire codec config protocol storage process_queue staging engines "
    "tables files audit runtime sums base connection runs asynchronous relay testing"
)
LAYERS = ["mq_backends", *(f"federation.{name}" for name in PACKAGES.split())]
LAYERS += ["federation", "federation.integrations", "federation.demo", "federation.cli"]


def layer_of(module):
    parts = module.split(".")
    return ".".join(parts[:2]) if parts[0] == "federation" else parts[0]


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PROJECT = "federation", "mq_backends", "benchmarks", "tests"
MODULES = {module_of(file): file for folder in PROJECT for file in ROOT.glob(f"{folder}/**/*.py")}


@cache
def imports_of(file):
    """Also those inside functions and under `TYPE_CHECKING`."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found


def test_no_modules_import_each_other_in_a_circle():
    """The sorter's error lists the circle."""
    graph = {name: imports_of(file) & MODULES.keys() - {name} for name, file in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_imports_point_down():
    upward = set()
    for file in [*ROOT.glob("federation/**/*.py"), *ROOT.glob("mq_backends/**/*.py")]:
        name = file.relative_to(ROOT)
        own = LAYERS.index(layer_of(module_of(file)))
        upward |= {(str(name), layer) for layer in map(layer_of, imports_of(file)) if layer in LAYERS[own + 1 :]}
    assert upward == set()


@pytest.mark.parametrize("package", ["wire", "protocol"])
def test_the_wire_and_the_protocol_have_no_threads_clock_or_files(package):
    used = {
        module.partition(".")[0] for file in ROOT.glob(f"federation/{package}/**/*.py") for module in imports_of(file)
    }
    assert not used & {"threading", "asyncio", "time", "datetime", "os", "pathlib", "socket", "sqlite3", "mq_backends"}


WAY_IN = {f"federation.protocol.{name}" for name in ("core", "clock", "effects", "notes", "rows", "views")}
"""All but the first hold only data."""
MUTATORS = "add append appendleft clear difference_update discard extend pop popitem popleft remove setdefault update"


def declared_fields(tree):
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    listed = {node.target.id for each in classes for node in each.body if isinstance(node, ast.AnnAssign)}
    return listed | {each.attr for each in changed_attributes(tree) if ast.unparse(each.value) == "self"}


def changed_attributes(tree):
    """Those that are assigned or deleted, or whose containers are changed in place."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            changed = node
        elif isinstance(node, ast.Attribute) and node.attr in MUTATORS.split():
            changed = node.value
        else:
            continue
        while isinstance(changed, ast.Subscript):
            changed = changed.value
        if isinstance(changed, ast.Attribute):
            yield changed


def foreign_writes(source):
    own = declared_fields(tree := ast.parse(source))
    return {ast.unparse(each) for each in changed_attributes(tree) if each.attr not in own}


def test_each_part_of_the_protocol_changes_only_the_fields_that_it_declares():
    found = {
        (file.name, each)
        for file in ROOT.glob("federation/protocol/**/*.py")
        for each in foreign_writes(file.read_text())
    }
    # The ledger fills the commit that it is going to hand out.
    allowed = {("ledger.py", f"self._pending.{field}") for field in Commit.__struct_fields__}
    # Slots and deliveries are the window's own records.
    slots = declared_fields(ast.parse((ROOT / "federation/protocol/send/slots.py").read_text()))
    allowed |= {(file, each) for file, each in found if file == "window.py" and each.rpartition(".")[2] in slots}
    assert found - allowed == set()


@pytest.mark.parametrize(
    "line",
    ["peer.waiters += 1", "self._space.claimed.add(1)", "del self._outbox.failures[1]", "a, window.used = 1, 2"],
)
def test_a_write_into_another_part_would_be_found(line):
    assert len(foreign_writes(f"class Part:\n def f(self):\n  self.own = []\n  self.own.append(1)\n  {line}")) == 1


def test_the_core_is_the_only_way_into_the_protocol():
    for file in set(ROOT.glob("federation/**/*.py")) - set(ROOT.glob("federation/protocol/**/*.py")):
        assert {name for name in imports_of(file) if name.startswith("federation.protocol.")} <= WAY_IN, file
        assert not re.search(r"\b_?core\._", file.read_text()), file
    config = load_config({"session": "s", "party": "a:1", "parties": ["a:1", "b:2"]})
    core = Core(config, Clock(config.timeouts, 0, 0), print, print, SimpleNamespace(rows=list), bytes(16), 0)
    shown = [getattr(core, name) for name in dir(core) if not name.startswith("_")]
    assert [each for each in shown if not (callable(each) or isinstance(each, bool | float))] == []


CORE = [
    file
    for package in ("protocol", "runtime", "wire", "staging")
    for file in ROOT.glob(f"federation/{package}/**/*.py")
]
ITS_USERS = {"sum", "sums", "masked", "contribute", "aggregate", "arbiter", "relay", "torch", "flower"}


def words_in(source):
    """Those of its names and texts. A comment or docstring may give an example, and `sum` alone is arithmetic."""
    nodes, texts = list(ast.walk(ast.parse(source))), []
    ignored = {node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)}
    for node in set(nodes) - ignored:
        texts += [field for _, field in ast.iter_fields(node) if isinstance(field, str)]
    texts = set(texts) - {"sum", "masked_crc"}
    return {word.lower() for text in texts for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)}


def core_files_with(words):
    return {str(file.relative_to(ROOT / "federation")) for file in CORE if words & words_in(file.read_text())}


def test_the_core_does_not_name_its_users():
    assert core_files_with(ITS_USERS - {"sum", "masked", "contribute"}) == set()
    # A rule of `egress` may say `masked`, and one guard holds every send against all the rules.
    assert core_files_with(ITS_USERS) == {"runtime/egress.py", "runtime/dialogue.py"}


def test_who_leads_a_run_is_known_to_few_parts_of_the_protocol():
    """Letting a party in takes frames of its own. The other parts know only which run they are in."""
    deciding = {file for file in core_files_with({"leader"}) if not file.startswith("runtime/")}
    data = {"wire/frames.py", "protocol/rows.py", "protocol/effects.py"}
    assert deciding - data == {"protocol/core.py", "protocol/peers/runs.py", "protocol/waits/runs.py"}


@pytest.mark.parametrize(
    "line", ["class MaskedSum: pass", "config.is_relay", "SUM_PREFIX = 1", "log(f'the relay {x}')", "f(arbiter=1)"]
)
def test_a_users_name_in_the_core_would_be_found(line):
    assert words_in(line) & ITS_USERS
    assert not words_in('"""Such as a sum."""\nchecksum = sum(summary)  # As a relay does.') & ITS_USERS


def test_no_test_and_no_integration_reaches_into_a_connection():
    folders = "tests", "federation/integrations/flower", "federation/integrations/fate"
    files = {file for folder in folders for file in ROOT.glob(f"{folder}/**/*.py")} - {Path(__file__)}
    assert [file for file in files if "._life" in file.read_text()] == []


def test_only_its_integration_imports_spark():
    for file in set(ROOT.glob("federation/**/*.py")) - set(ROOT.glob("federation/integrations/spark/*.py")):
        assert not [module for module in imports_of(file) if "spark" in module], file


def test_a_small_message_is_one_that_backends_take_promptly():
    assert SMALL_MESSAGE_BYTES <= PROMPT_BYTES


def test_a_relay_takes_the_largest_message():
    assert MAX_MESSAGE_BYTES <= protocol.MAX_MESSAGE_BYTES


def test_drivers_and_large_libraries_are_imported_only_on_use():
    script = "import sys; from federation import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert "federation.connection" in loaded
    assert not loaded & {"pika", "pulsar", "pandas", "pyarrow", "torch", "pyspark", "scipy", "http.client", "httptools"}


def test_the_exports_are_the_documented_ones():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in federation.__all__ if f"`{name}" not in page or not getattr(federation, name)] == []
