"""A real FATE 2.2 job: private set intersection, then Paillier-encrypted vertical logistic regression.

Runs in the environment of `tests.testbed.fate`, with a process per party. It takes a transport and each party's
settings for it as JSON, and prints each role's result as JSON. The data is scikit-learn's copy of UCI's Breast Cancer
Wisconsin (Diagnostic) set.

Each party imports FATE and its own transport after the fork, as on a machine of its own. Imports are half of this job,
so a transport that was imported for both contenders would hide what it costs, and lend the other its libraries.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.datasets import load_breast_cancer  # type: ignore[import-not-found, import-untyped, unused-ignore]

_TRAINING = {
    "epochs": 3,
    "batch_size": None,
    "optimizer_param": {"method": "sgd", "penalty": "l2", "alpha": 0.01, "optimizer_params": {"lr": 0.5}},
    "learning_rate_param": {"method": "constant", "scheduler_params": {"factor": 1.0}},
}

Job = Callable[[Any], dict[str, Any]]
"""Takes a party's `Context`, and returns its result."""


def main(transport: str, settings: dict[str, Any], job: Job) -> None:
    processes = multiprocessing.get_context("fork")
    everyone_done = processes.Barrier(len(settings))
    with tempfile.TemporaryDirectory() as folder:
        folders = {role: Path(folder, role) for role in settings}
        running = [
            processes.Process(target=_play, args=(job, transport, settings[role], folders[role], everyone_done))
            for role in settings
        ]
        for process in running:
            process.start()
        try:
            while any(process.exitcode is None for process in running):
                # FATE's workers keep a dead party's sentinel open.
                wait([process.sentinel for process in running if process.exitcode is None], timeout=1)
                if any(process.exitcode for process in running):
                    sys.exit("a party failed")
        finally:
            for process in running:
                process.kill()
        print(json.dumps({role: json.loads((folders[role] / "result.json").read_text()) for role in settings}))


def _play(job: Job, transport: str, settings: Any, folder: Path, everyone_done: Any) -> None:
    from fate.arch import Context
    from fate.arch.computing.backends.standalone import CSession

    folder.mkdir()
    computing = CSession(folder.name, data_dir=str(folder), options={"task_cores": 2})
    try:
        opening = time.perf_counter()
        opener = _open_fedbus if transport == "fedbus" else _open_fates_own
        context = Context(computing=computing, federation=opener(settings, computing))
        start = time.perf_counter()
        result = job(context)
        end = time.perf_counter()
        times = {"seconds": end - start, "seconds_with_opening": end - opening}
        (folder / "result.json").write_text(json.dumps(result | times))
        if transport == "fate":
            everyone_done.wait()  # Its `destroy` also removes what peers have yet to read.
        context.federation.destroy()
    finally:
        computing.destroy()


def _open_fedbus(settings: Any, computing: Any) -> Any:
    from federation.integrations.fate import open_federation

    return open_federation(settings, computing)


def _open_fates_own(settings: Any, computing: Any) -> Any:
    from fate.arch.federation.backends.rabbitmq import RabbitmqFederation

    party, parties = tuple(settings["party"].split(":")), [tuple(each.split(":")) for each in settings["parties"]]
    broker = "127.0.0.1", settings["port"], settings["admin_port"], "guest", "guest"
    return RabbitmqFederation.from_conf(settings["session"], computing, party, parties, {}, *broker, "client", 1 << 20)


def _train(context: Any) -> dict[str, Any]:
    # As in FATE's own components, the algorithms are imported once the federation is open.
    from fate.arch.protocol.psi import psi_run
    from fate.ml.glm.hetero import coordinated_lr

    if context.is_on_arbiter:
        coordinated_lr.CoordinatedLRModuleArbiter(early_stop="diff", tol=1e-9, **_TRAINING).fit(context.sub_ctx("lr"))
        return {}
    shared = psi_run(context.sub_ctx("psi"), read_share(context))
    module = coordinated_lr.CoordinatedLRModuleGuest if context.is_on_guest else coordinated_lr.CoordinatedLRModuleHost
    model = module(init_param={"method": "zeros", "fit_intercept": context.is_on_guest}, **_TRAINING)
    model.fit(context.sub_ctx("lr"), shared)
    return {"rows": sorted(map(int, shared.as_pd_df()["id"])), "weights": model.estimator.w.detach().ravel().tolist()}


def read_share(context: Any) -> Any:
    """The guest has the label and 10 features of rows 0 to 519; the host, 20 features of rows 40 to 568."""
    from fate.arch.dataframe import PandasReader

    features, label = load_breast_cancer(return_X_y=True)
    frame = pd.DataFrame((features - features.mean(0)) / features.std(0)).add_prefix("x")
    frame = frame.iloc[:520, :10].assign(y=label[:520]) if context.is_on_guest else frame.iloc[40:, 10:]
    frame = frame.assign(id=frame.index.astype(str), sample_id=frame.index.astype(str))
    label_name = "y" if context.is_on_guest else None
    return PandasReader(sample_id_name="sample_id", match_id_name="id", label_name=label_name).to_frame(context, frame)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), _train)
