"""The manual's job with `contribute` and `aggregate`, and what must hold of each sum.

A site that trains again makes another value. Each value has its own serial, at a place of its own among the integers,
so a sum shows exactly which values are in it, and how often.
"""

import random
from collections import defaultdict
from typing import Any

import numpy as np

from federation import Aggregate, Party
from tests.simulation.runs.programs import Program
from tests.simulation.runs.visit import Visit

_Sum = tuple[str, str]
"""A run and a tag."""


class Summing(Program):
    def __init__(self, parties: list[Party], chance: random.Random) -> None:
        super().__init__(parties, chance)
        self._arbiter, *self._clients = parties
        self._is_masked, self._size = chance.random() < 0.8, chance.choice([3, 3, 1000, 20_000])
        self._members = parties if chance.random() < 0.3 else self._clients
        self._terms = {
            "at_least": chance.choice([1, 2, 2, chance.randint(1, len(self._members))]),
            "grace": chance.choice([None, None, 0, 2]),
            "timeout": chance.choice([None, None, None, 6]),
        }
        self._offers: list[tuple[_Sum, Party, int, Any]] = []
        """By serial, with the weight and the floats."""
        self._results: dict[_Sum, Aggregate] = {}
        self._told: defaultdict[_Sum, set[Party]] = defaultdict(set)
        """Those who were told that they were counted."""

    def play(self, visit: Visit) -> None:
        if visit.party != self._arbiter:
            while (tag := visit.latest("model", self._arbiter)) != "end":
                if self._contribute(visit, tag):
                    self._told[visit.run, tag].add(visit.party)
                    self._check_told(visit, (visit.run, tag))
            return
        first, model = visit.state or (0, self._train(visit))
        for number in range(first, self._rounds):
            visit.save((number, model))
            visit.remote(model, "model", number, self._clients, supersede=True)
            if self._arbiter in self._members:
                self._contribute(visit, str(number))
            result = visit.aggregate(number, self._members, masked=self._is_masked, **self._terms)
            self._check(visit, (visit.run, str(number)), result)
            model = self._train(visit)
        visit.remote((visit.run, b""), "model", "end", self._clients, supersede=True)

    def _contribute(self, visit: Visit, tag: str) -> bool:
        self._train(visit)
        serial, weight, scale = (
            len(self._offers),
            self._chance.randint(1, 1000),
            self._chance.choice([1, 1, 1e-13, 1e6]),
        )
        floats = np.random.default_rng(serial).standard_normal(self._size, np.float32) * np.float32(scale)
        self._offers.append(((visit.run, tag), visit.party, weight, floats))
        serials = np.array([(serial + 1) * (party == visit.party) for party in self._parties])
        value = {
            "floats": floats,
            "serials": serials,
            "weights": [weight * (party == visit.party) for party in self._parties],
        }
        return visit.contribute(value, tag, self._arbiter, weight=weight, masked=self._is_masked)

    def _check(self, visit: Visit, key: _Sum, result: Aggregate) -> None:
        offers = []
        for party, serial, square in zip(self._parties, result.sum["serials"], result.sum["weights"], strict=True):
            alike = (
                each for at, each in enumerate(self._offers, 1) if (at * each[2], each[2] ** 2) == (serial, square)
            )
            if (offer := next(alike, None)) and offer[:2] == (key, party) and party in result.parties:
                offers.append(offer[2:])
            elif serial or party in result.parties:
                return visit.violate(f"the sum {key} has a wrong value of {party}")
        weights, floats = zip(*offers, strict=True)
        exact = np.average(np.array(floats, float), axis=0, weights=weights)
        bound = np.average(np.abs(floats).max(axis=1).astype(float), weights=weights)
        if result.weight != sum(weights) or np.abs(result.mean["floats"] - exact).max() > bound * 2**-23:
            visit.violate(f"the mean of {key} is wrong")
        first = self._results.setdefault(key, result)
        if first.parties != result.parties or not np.array_equal(first.mean["floats"], result.mean["floats"]):
            visit.violate(f"the sum {key} came out otherwise than before")
        self._check_told(visit, key)

    def _check_told(self, visit: Visit, key: _Sum) -> None:
        if key in self._results and (misled := self._told[key] - set(self._results[key].parties)):
            visit.violate(f"{', '.join(map(str, misled))} was told that it is in the sum {key}, and is not")
