"""As in tests/protocol, `job` is joined in memory."""

from tests.audit.test_report import report
from tests.protocol.conftest import job, pytest_pyfunc_call, three

__all__ = ["job", "pytest_pyfunc_call", "report", "three"]
