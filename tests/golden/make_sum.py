"""Leaves a masked sum that only one site has helped to unmask."""

import shutil
from contextlib import suppress
from unittest.mock import patch

import numpy as np

import federation
from federation.sums.messages import Certificate
from federation.sums.site import Site
from tests.cli.helpers import fedbus
from tests.jobs import in_background

ARBITER, SITES = "arbiter:0", ["site:1", "site:2"]


def join(folder, party):
    place = {"broker": {"url": (folder / "bus").as_uri()}, "state_dir": folder / "state"}
    return federation.join(folder / f"{party.replace(':', '-')}.yaml", session="golden", **place)


def contribute(fed, number):
    value = {"floats": np.float32([1, -2]) * number, "integers": np.array([3, 4]) * number, "loss": 0.5 * number}
    return fed.contribute(value, "update", 0, ARBITER, weight=number)


def make(folder):
    def answer(site, request, real=Site.answer):
        if isinstance(request, Certificate) and request.phase == "values" and site._me == SITES[1]:
            raise federation.FederationError("it is a sample")
        return real(site, request)

    fedbus("init", folder, "--parties", ",".join([ARBITER, *SITES]), check=True)
    arbiter, *sites = [join(folder, party) for party in [ARBITER, *SITES]]
    with patch.object(Site, "answer", answer), suppress(federation.FederationError):
        for number, site in zip([1, 3], sites, strict=True):
            in_background(contribute, site, number)
        arbiter.aggregate("update", 0, SITES)
    for fed in *sites, arbiter:
        fed.abort("it is a sample")
    shutil.rmtree(folder / "bus")
