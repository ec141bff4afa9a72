"""What a world of `join` consists of. The managers and the faults change it, and the checks read it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from federation import Party
from federation.config import Config
from federation.config.broker import Broker
from tests.simulation.job import SESSION, TIMEOUTS, Job
from tests.simulation.operators import Operators
from tests.simulation.runs.service import Service
from tests.simulation.stage import Stage


class Scene(Stage):
    def __init__(self, seed: int, on_trace: Callable[[str], None] | None, sizes: Sequence[int]) -> None:
        super().__init__(f"runs {seed}", on_trace)
        chance, broker = self.chance, Broker(url=("file:///simulated",))
        parties = [Party("site", number) for number in range(chance.choice(sizes))]
        self.job = Job(parties, 1, chance.random() < 0.5, chance.choice([None, None, None, True]), False, None)
        configs = [
            Config(SESSION, each, (), state_dir=Path("/state"), broker=broker, timeouts=TIMEOUTS) for each in parties
        ]
        self.services = [Service(self, each) for each in map(Operators(self.job).applied_to, configs)]
        self.leader = self.services[0]
