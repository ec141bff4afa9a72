"""The `ServerApp`'s party."""

import logging
import secrets
import threading
import time
import traceback
from contextlib import suppress

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import ServerApp
from flwr.supercore.run import Run

from federation.config import Config
from federation.connection import Federation
from federation.errors import FederationError
from federation.integrations.flower.app import App, Settings, enter, node_id
from federation.integrations.flower.grid import CLIENTS_FAULT, FederatedGrid
from federation.integrations.flower.messages import content_of, records_of
from federation.integrations.flower.state import StateFile

log = logging.getLogger(__name__)


def serve(config: Config, app: App, overrides: Settings, wait: float) -> None:
    """A run that did not end well is taken up again, with its id and its state."""
    run_config, server_app = app.run_config(overrides), app.load("serverapp", ServerApp)
    with Federation(config) as fed:
        saved = (file := StateFile(config)).read()
        run = Run.create_empty(saved.run_id or 1 + secrets.randbits(62))
        run.fab_id, run.fab_version, run.override_config = app.id, app.version, overrides
        context = enter(run.run_id, SUPERLINK_NODE_ID, {}, content_of(saved.state), dict(run_config))
        saving = threading.Lock()

        def save(next_serial: int = 0) -> None:
            with saving:
                saved.next_serial = max(saved.next_serial, next_serial)
                if threading.current_thread() is threading.main_thread():  # Others might find it half changed.
                    saved.state = records_of(context.state) if saved.run_id else []
                file.write(saved)

        saved.run_id = run.run_id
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
        saved.run_id = 0
        save()
        try:
            fed.close()
        except CLIENTS_FAULT as error:
            log.warning("the run is over, but a client lacks a message: %s", error)


def _wait_for_clients(fed: Federation, grid: FederatedGrid, seconds: float) -> None:
    """Otherwise the first round would have only the quickest."""
    deadline, clients = time.monotonic() + seconds, {node_id(party): party for party in fed.parties()}
    while (absent := clients.keys() - grid.get_node_ids()) and time.monotonic() < deadline:
        time.sleep(0.05)
    if absent:
        log.warning("starting without %s, which may join later", ", ".join(str(clients[node]) for node in absent))
