"""The `ServerApp`'s party."""

import logging
import threading
import time
import traceback
from contextlib import suppress

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import ServerApp
from flwr.supercore.run import Run

from federation.connection import Federation
from federation.errors import FederationError
from federation.integrations.flower import state
from federation.integrations.flower.app import App, Settings, enter, node_id
from federation.integrations.flower.grid import FederatedGrid
from federation.integrations.flower.messages import Checkpoint, content_of, records_of
from federation.integrations.flower.party_file import PartyFile
from federation.runs.joined import JoinedFederation
from federation.wire.envelope import fingerprint

log = logging.getLogger(__name__)


def serve(file: PartyFile, app: App, overrides: Settings, wait: float, *, fresh: bool) -> None:
    config, run_config, server_app = file.config, app.run_config(overrides), app.load("serverapp", ServerApp)
    with state.join(file, config.party, fresh=fresh) as fed:
        if (saved := state.restore(fed, config)).is_over:
            log.warning("the app had already returned, so this only ends its run")
        else:
            run = Run.create_empty(saved.run_id or 1 + int.from_bytes(fingerprint(fed.run_id)[:7]))
            run.fab_id, run.fab_version, run.override_config, run.series_id = app.id, app.version, overrides, run.run_id
            context = enter(run.run_id, SUPERLINK_NODE_ID, {}, content_of(saved.state), dict(run_config))
            saving = threading.Lock()

            def save(next_serial: int = 0) -> None:
                """It also releases the replies that have come."""
                with saving:
                    saved.next_serial = max(saved.next_serial, next_serial)
                    if threading.current_thread() is threading.main_thread():  # Others might find it half changed.
                        saved.state = records_of(context.state)
                    state.save(fed, saved)

            grid = FederatedGrid(fed, app, run, run_config, saved.next_serial, save)
            try:
                _wait_for_clients(fed, grid, wait)
                server_app(grid=grid, context=context)
                grid.check()
            except BaseException as error:
                if isinstance(error, OSError | UnicodeError) and not isinstance(error, FederationError):
                    traceback.print_exc()  # The command would give one line, which does not say where in the app.
                with suppress(FederationError):
                    save()
                raise
            finally:
                grid.stop()
            state.save(fed, Checkpoint(is_over=True))  # Clients that have heard of the end would not come back.
        _excuse_clients(fed)


def _excuse_clients(fed: JoinedFederation) -> None:
    """What they lack is of no more use."""
    fed._go_on_without(fed.parties())
    while error := fed._take_failure():
        log.warning("the run is over, but a client lacks a message: %s", error)


def _wait_for_clients(fed: Federation, grid: FederatedGrid, seconds: float) -> None:
    """Otherwise the first round would have only the quickest."""
    deadline = time.monotonic() + seconds
    while True:
        online = set(grid.get_node_ids())
        if not (absent := [str(party) for party in fed.parties() if node_id(party) not in online]):
            return
        if time.monotonic() >= deadline:
            log.warning("starting without %s, which may join later", ", ".join(absent))
            return
        time.sleep(0.05)
