from collections import Counter

import numpy as np
from greenlet import getcurrent

from federation import FederationError
from federation.runtime.dialogue import Dialogue
from tests.protocol.pair import in_background, wait_until

ARBITER = "arbiter:0"
SITES = [f"site:{number}" for number in range(1, 11)]
STEPS = [
    "hello",
    *(
        f"{phase} {step}"
        for phase in ("bounds", "values")
        for step in ("keys", "shares", "upload", "signature", "reveal")
    ),
]
"""What a site sends in a masked sum that loses nobody."""


def value_of(site, version=0):
    number = int(str(site).partition(":")[2]) + 100 * version
    return {"w": np.random.default_rng(number).standard_normal(50, np.float32), "who": 1 << number}


def assert_is_mean_of(result, values):
    """All have the weight 1."""
    assert result.sum["who"] == sum(each["who"] for each in values)
    assert np.abs(result.mean["w"] - np.mean([each["w"].astype(float) for each in values], axis=0)).max() < 3e-7
    assert result.weight == len(values) == len(result.parties)


def names(parties):
    return list(map(str, parties))


class Call:
    """A task of the party's own process, which a kill ends."""

    def __init__(self, job, party, function):
        self.outcome = None

        def run():
            getcurrent().process = process
            try:
                self.outcome = [function()]
            except FederationError as error:
                self.outcome = [error]

        process = job.process_of(party)
        process.spawn(run)

    def result(self, seconds=1000):
        """Or its error."""
        return wait_until(lambda: self.outcome, "a call", seconds)[0]


class Consortium:
    def __init__(self, job, sites=3, joins=False, **settings):
        self.job, self.sites, self._settings = job, SITES[:sites], settings
        job.shared["parties"] = [ARBITER, *self.sites]
        self._open, self.feds = job.join if joins else job.connect, {}
        for party in job.shared["parties"]:
            self.start(party)

    @property
    def arbiter(self):
        return self.feds[ARBITER]

    def start(self, party, **settings):
        self.feds[party] = in_background(self._open, party, **self._settings | settings).result(1000)
        return self.feds[party]

    def restart(self, party, **settings):
        self.job.kill(party)
        return self.start(party, **settings)

    def contribute(self, site, value=None, tag=0, **options):
        value, fed = value_of(site) if value is None else value, self.feds[site]
        return Call(self.job, site, lambda: fed.contribute(value, "update", tag, ARBITER, **options))

    def contribute_all(self, **options):
        return {site: self.contribute(site, **options) for site in self.sites}

    def aggregate(self, tag=0, parties=None, **options):
        return self.arbiter.aggregate("update", tag, parties or self.sites, **options)

    def aggregating(self, **options):
        fed = self.arbiter
        return Call(self.job, ARBITER, lambda: fed.aggregate("update", 0, self.sites, **options))


def before_sends(monkeypatch, hook):
    """Calls `hook(party, count)` before each message of a sum, with the number that the party has sent so far."""
    send, counts = Dialogue.send, Counter()

    def hooked(dialogue, *arguments, **options):
        counts[party := str(dialogue.config.party)] += 1
        hook(party, counts[party] - 1)
        send(dialogue, *arguments, **options)

    monkeypatch.setattr(Dialogue, "send", hooked)
    return counts


def kill_before(job, monkeypatch, victims, kill=None):
    """`victims` has the number of the message that each is not to send. Returns a list that takes those killed."""
    killed = []

    def hook(party, count):
        if victims.get(party) == count:
            killed.append(party)
            (kill or job.kill)(party)
            job.process_of(party).check()

    before_sends(monkeypatch, hook)
    return killed
