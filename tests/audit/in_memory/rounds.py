"""The manual's training job, for a `job` that is joined in memory."""

import numpy as np

from tests.jobs import KIB, noise
from tests.protocol.pair import sleep, wait_until
from tests.sums.helpers import ARBITER, Call


class Rounds:
    """`way` is `gather`, `plain` or `masked`. `seconds` is how long a site trains, by its name."""

    def __init__(self, job, way="gather", *, sites=3, rounds=5, joins=True, size=300 * KIB, seconds=None, **settings):
        self.job, self.sites = job, [f"site:{number}" for number in range(1, sites + 1)]
        self._way, self._rounds, self._joins, self._size, self._seconds = way, rounds, joins, size, seconds or {}
        self._settings, self._calls, self.round = {"window": 256 * KIB, "timeouts": {"peer": 30}} | settings, {}, None
        job.shared["parties"] = [ARBITER, *self.sites]

    def start(self, *parties, **options):
        for party in parties or self.job.shared["parties"]:
            fed = (self.job.join if self._joins else self.job.connect)(party, **self._settings, **options)
            play = self._lead if party == ARBITER else self._train
            self._calls[party] = Call(self.job, party, lambda fed=fed, play=play: play(fed))

    def kill(self, party, in_round):
        wait_until(lambda: self.round == in_round, "the round", 600)
        sleep(0.1)
        self.job.kill(party)
        del self._calls[party]

    def finish(self):
        """The paths of the logs."""
        assert {call.result() for call in self._calls.values()} == {None}
        return [self.job.log_of(party) for party in self.job.shared["parties"] if party in self.job.volumes]

    def _lead(self, fed):
        with fed:
            for number in range((self._joins and fed.state) or 1, self._rounds + 1):
                self.round = number
                if self._joins:
                    fed.save(number)
                fed.remote(noise(self._size, number), "model", number, self.sites, supersede=True)
                if self._way == "gather":
                    fed.gather("update", number, self.sites, at_least=2, grace=3)
                else:
                    fed.aggregate("update", number, self.sites, at_least=2, grace=3, masked=self._way == "masked")
            fed.remote(None, "model", "end", self.sites, supersede=True)

    def _train(self, fed):
        with fed:
            while (newest := fed.latest("model", ARBITER))[1] is not None:
                sleep(self._seconds.get(str(fed.party), 1))
                update = np.full(10, 0.123456)
                if self._way == "gather":
                    fed.remote(update, "update", newest[0], ARBITER, first_wins=True)
                else:
                    fed.contribute(update, "update", newest[0], ARBITER, weight=987654, masked=self._way == "masked")
