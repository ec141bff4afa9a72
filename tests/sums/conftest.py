"""As in tests/protocol, `job` is joined in memory."""

from tests.protocol.conftest import job, pytest_pyfunc_call

__all__ = ["job", "pytest_pyfunc_call"]
