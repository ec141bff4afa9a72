"""Logistic regression across an arbiter, a guest and a host, in the two classic ways.

The averaging uses a masked sum. The arbiter learns each round's mean, the rough scale of the updates and the total
number of patients, but neither holder's update. The holders are not hidden from each other: there are only two, so the
mean and its own update tell each of them much about the other's.

The vertical regression is not private: scores and residuals travel as they are, and the residuals give the labels away.
"""

from collections.abc import Iterator

import numpy as np

from federation import FederationBase, Table
from federation.demo.data import Floats, Samples

ROUNDS = 40
LEARNING_RATE = 0.5


def residuals(scores: Floats, labels: Floats) -> Floats:
    probabilities: Floats = 1 / (1 + np.exp(-scores))
    return probabilities - labels


def step(weights: Floats, features: Floats, errors: Floats) -> Floats:
    return weights - LEARNING_RATE * features.T @ errors / len(errors)


def train_pooled(train: Samples) -> Floats:
    """The same model, as if all the data were in one place."""
    weights = np.zeros(train.features.shape[1])
    for _ in range(ROUNDS):
        weights = step(weights, train.features, residuals(train.features @ weights, train.labels))
    return weights


# Federated averaging: each holder has some of the patients. The model travels as an object, and updates in a sum.


def average_as_arbiter(fed: FederationBase, width: int) -> Iterator[Floats]:
    """Yields the model after each round."""
    holders = fed.parties("guest", "host")
    weights = np.zeros(width)
    for round_ in range(ROUNDS):
        fed.remote(weights, "model", round_, holders)
        weights = fed.aggregate("update", round_, holders).mean
        yield weights


def average_as_holder(fed: FederationBase, mine: Samples) -> None:
    arbiter = fed.parties("arbiter")
    for round_ in range(ROUNDS):
        [weights] = fed.get("model", round_, arbiter)
        weights = step(weights, mine.features, residuals(mine.features @ weights, mine.labels))
        fed.contribute(weights, "update", round_, arbiter, weight=len(mine.labels))


# Vertical regression: each holder has some of the columns, and the guest has the labels.
# Per-patient scores and residuals travel as tables.


def regress_as_guest(fed: FederationBase, train: Samples, test_features: Floats) -> Iterator[Floats]:
    """Yields the scores of the held-out patients after each round."""
    host = fed.parties("host")
    weights = np.zeros(train.features.shape[1])
    for round_ in range(ROUNDS):
        [theirs] = fed.get("scores", round_, host)
        errors = residuals(train.features @ weights + _scores(theirs), train.labels)
        fed.remote(Table.from_pairs(enumerate(errors.tolist())), "residuals", round_, host)
        weights = step(weights, train.features, errors)
        [theirs] = fed.get("held-out scores", round_, host)
        yield test_features @ weights + _scores(theirs)


def regress_as_host(fed: FederationBase, features: Floats, test_features: Floats) -> None:
    guest = fed.parties("guest")
    weights = np.zeros(features.shape[1])
    for round_ in range(ROUNDS):
        fed.remote(Table.from_arrow({"score": features @ weights}), "scores", round_, guest)
        [errors] = fed.get("residuals", round_, guest)
        weights = step(weights, features, np.array([error for _, error in errors.collect()]))
        fed.remote(Table.from_arrow({"score": test_features @ weights}), "held-out scores", round_, guest)


def _scores(table: Table) -> Floats:
    return np.asarray(table.to_arrow()["score"])
