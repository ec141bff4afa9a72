from contextlib import ExitStack

import pytest

import federation
from tests.cli.helpers import party_file


@pytest.fixture
def connect(job):
    """From a party file, which a test can edit. It is `fed.file`."""
    with ExitStack() as stack:

        def connect(party, **overrides):
            fed = federation.connect(file := party_file(job, party, **overrides))
            stack.callback(fed.abort, "the test is over")
            fed.file = file
            return fed

        yield connect
