"""One party of a job that uses `join`."""

from federation.config import Config
from tests.simulation.machine import Machine
from tests.simulation.stage import Stage


class Service(Machine):
    def __init__(self, stage: Stage, config: Config) -> None:
        super().__init__(stage, config.party)
        self.config, self.last_words = config, ""
        self.is_fresh = False
        """Its operator asks for that until a `join` has returned."""

    def say(self, words: str) -> None:
        self.last_words = " ".join(words.split())
        self.stage.trace(f"{self.party} {self.last_words}")
