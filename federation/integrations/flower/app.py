"""The app that the operator gave us. No code comes from another party."""

from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.common.config import flatten_dict, get_metadata_from_config, get_project_config, parse_config_args
from flwr.supercore.object_ref import load_app
from flwr.supercore.task_identity import TaskIdentity

from federation.errors import ConfigError
from federation.party import Party
from federation.wire.envelope import fingerprint

Settings = dict[str, bool | float | int | str]


class App:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            project = get_project_config(folder)
            self._own = project["tool"]["flwr"]["app"]
            self._defaults: Settings = flatten_dict(self._own.get("config", {}))
        except ValueError as error:
            raise ConfigError(f"{folder / 'pyproject.toml'}: {' '.join(str(error).split())}") from None
        self.id, self.version = get_metadata_from_config(project)
        self.name = f"{self.id} {self.version}"

    def run_config(self, overrides: Settings) -> Settings:
        if unknown := [key for key in overrides if key not in self._defaults]:
            raise ConfigError(f"the run config has {unknown[0]!r}, which is not in the app's [tool.flwr.app.config]")
        return self._defaults | overrides

    def load(self, component: str, kind: type) -> Any:
        if (reference := self._own["components"].get(component)) is None:
            raise ConfigError(f"the app's [tool.flwr.app.components] has no {component}")
        try:
            loaded = load_app(reference, ConfigError, self._folder)
        except ModuleNotFoundError as error:
            raise ConfigError(f"cannot load {reference}: {error}; install the app's dependencies first") from None
        if not isinstance(loaded, kind):
            raise ConfigError(f"{reference} is not a {kind.__name__}")
        return loaded


def parse_settings(texts: tuple[str, ...]) -> Settings:
    """As Flower's own `--run-config` and `--node-config` do, which would pass over text with no `=`."""
    if bare := [text for text in texts if "=" not in text and not text.endswith(".toml")]:
        raise ConfigError(f"expected KEY=VALUE or a .toml file, not {bare[0]!r}")
    try:
        return dict(parse_config_args(list(texts)))
    except ValueError as error:
        raise ConfigError(f"cannot read the settings: {error}") from None


@cache
def node_id(party: Party) -> int:
    """The same at every party, in whatever order their files list it."""
    return int.from_bytes(fingerprint(str(party))[:7]) + 2  # Flower keeps 0 and 1 for itself.


def enter(run_id: int, node: int, node_config: Settings, state: RecordDict, run_config: Settings) -> Context:
    """Flower's `Message` also reads who we are from a global."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = node, run_id, node
    return Context(run_id, node, node_config, state, run_config, series_id=run_id)
