"""Federated averaging that goes on without a lost client, takes it back, and resumes from a checkpoint.

    fedbus init averaging --parties arbiter:0,client:1,client:2,client:3
    fedbus run averaging --session first -- python examples/federated_averaging.py --kill client:3

The clients' updates travel in a masked sum, so the arbiter sees their mean and no single one.

`--kill client:3` kills that client in round 3. The arbiter waits for it once, for `timeouts.peer`, and then goes on
without it. Seven seconds after the kill, the client is started again, and joins whichever round is current.
`--crash` ends the arbiter before round 18, and the same command without it goes on from there.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np

import federation

TRUE_WEIGHTS = np.random.default_rng(0).normal(size=500_000)
"""4 MB, which is more than the window."""
ROUNDS, KILL_ROUND, CRASH_ROUND = 20, 3, 18
QUORUM, TRAINING_SECONDS, AWAY_SECONDS = 2, 0.5, 7


def train_locally(client_id: int, weights: np.ndarray) -> tuple[np.ndarray, int]:
    """One step towards the mean of this client's rows, and how many there are."""
    mean = TRUE_WEIGHTS + np.random.default_rng(client_id).normal(scale=0.01, size=len(weights))
    return (weights + mean) / 2, 100 * client_id


def play_arbiter(fed: federation.JoinedFederation, crashes: bool) -> None:
    first, weights = fed.state or (1, np.zeros_like(TRUE_WEIGHTS))
    clients = fed.parties("client")
    for number in range(first, ROUNDS + 1):
        fed.save((number, weights))
        if crashes and number == CRASH_ROUND:
            os._exit(1)
        # A client that is away needs only the newest model, so this withdraws those that it has missed.
        fed.remote(weights, "model", number, clients, supersede=True)
        updates = fed.aggregate("update", number, clients, at_least=QUORUM)
        weights = updates.mean
        print(f"round {number}: clients {json.dumps([int(client.party_id) for client in updates.parties])}", flush=True)
    fed.remote(None, "model", "end", clients, supersede=True)
    print(f"largest error {np.abs(weights - TRUE_WEIGHTS).max():.8f}")


def play_client(fed: federation.Federation, is_killed: bool) -> None:
    """It needs no checkpoint, since each round starts from the arbiter's model."""
    (arbiter,) = fed.parties("arbiter")
    while True:
        number, weights = fed.latest("model", arbiter)
        if weights is None:
            return
        if is_killed and int(number) == KILL_ROUND:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(TRAINING_SECONDS)
        update, rows = train_locally(int(fed.party.party_id), weights)
        fed.contribute(update, "update", number, arbiter, weight=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kill", metavar="PARTY")
    parser.add_argument("--crash", action="store_true")
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.kill and not options.supervised:
        # This process stands for a site's service manager, which starts a killed client again a little later.
        if (status := subprocess.call([sys.executable, *sys.argv, "--supervised"])) != -signal.SIGKILL:
            sys.exit(status)
        options.kill = None
        time.sleep(AWAY_SECONDS)
    with federation.join(window="2MiB", timeouts={"peer": 5}) as fed:
        if fed.party.role == "arbiter":
            play_arbiter(fed, options.crash)
        else:
            play_client(fed, options.kill == str(fed.party))


if __name__ == "__main__":
    main()
