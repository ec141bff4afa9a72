"""The settings of a process that runs nothing but a relay."""

import subprocess
import sys
from pathlib import Path

LEAVES_GAPS = """
from federation.relay.process import prepare_process
from tests.testbed.memory import private_mib
from tests.testbed.servers import wait_until

prepare_process()
before = private_mib()
blocks = [b"x" * size for _ in range(100) for size in (1 << 20, 32 << 10)]
assert private_mib() > before + 90
del blocks[::2]
wait_until(lambda: private_mib() < before + 30, "the memory to come back")
"""


def test_memory_that_is_freed_between_live_buffers_goes_back_to_the_system():
    subprocess.run([sys.executable, "-c", LEAVES_GAPS], cwd=Path(__file__).parents[2], check=True)
