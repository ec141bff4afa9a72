"""What `make_run` leaves: a checkpoint, a value that was fetched since, and the logs of a run."""

from federation.audit.verification import verify
from tests.golden import each_sample
from tests.golden.make_run import join
from tests.golden.test_transfers import assert_whole
from tests.jobs import GUEST, HOST


@each_sample("run")
def test_the_run_goes_on(sample):
    with join(sample, "guest") as guest, join(sample, "host") as host:
        assert_whole(host.state)
        guest.remote({"a", "b", "c"}, "fetched", 0, HOST)
        assert host.get("fetched", 0, GUEST) == [{"a", "b", "c"}]
    for log in map(verify, sample.glob("state/audit/*")):
        assert {entry.transfer.run for entry in log.entries if entry.transfer} == {host.run_id}
