"""What goes wrong. Some faults strike one message or one effect, and others last a while. All end when it is calm."""

import errno
import math
import os
from collections.abc import Callable, Sequence
from functools import partial

from mq_backends import Topic
from tests.simulation import rogue
from tests.simulation.checks import Checks
from tests.simulation.disk import AMPLE_BYTES
from tests.simulation.interference import DISK_MARGIN_BYTES, FAILING_OPERATIONS, Interference
from tests.simulation.job import TIMEOUTS
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.tasks import Process


class Faults(Interference):
    def __init__(self, scene: Scene, checks: Checks) -> None:
        super().__init__(scene)
        self._scene, chance = scene, scene.chance
        self._checks, self._excuses, self._space = checks, checks.excuses, checks.space
        self._excuses.may_reorder = bool(self.message_rate)
        self._kill_rate = chance.choice([0, 0.0005, 0.003])
        self._write_rate = chance.choice([0, 0.01, 0.05])
        self._cut_rate = chance.choice([0, 0.01, 0.05])
        self._failing: dict[Site, tuple[int, str]] = {}
        """The error of a disk that is failing, and the part of the paths that it concerns."""
        self._short_of_descriptors: set[Site] = set()
        self._capacities: dict[Site, int] = {}
        self._kinds: list[Callable[[Site], None]] = [
            *(self._kill, self._leave, self._reset, self._swallow, self._take_line_down, self._refuse),
            *(self._slow_down, self._restart_broker, self._fail_disk, self._fill_disk, self._harm_outbox),
            *(self._harm_staged, self._lose_power, self._send_nonsense, self._run_out_of_descriptors),
            *(self._remove_member, self._rotate_keys, self._hoard),
        ]
        if scene.may_forget:
            self._kinds += [self._replace_disk]
        if scene.may_lose_data:
            self._kinds += [self._harm_records, self._wipe_state]
        # Leaving some kinds out of each run gives the others room to pile up.
        self._kinds = chance.sample(self._kinds, chance.randint(2, len(self._kinds)))

    def begin(self) -> None:
        """Some disks are small until well after the other faults, and some rotations are under way from the start."""
        scene, chance = self._scene, self._chance
        for site in scene.sites:
            if chance.random() < 0.15:
                self.count("small disk", site)
                self._excuses.short_of_disk.add(site)
                self._resize(site, DISK_MARGIN_BYTES + chance.choice([2, 3, 6]) * scene.job.smallest_limit())
                scene.scheduler.later(
                    scene.calm_at - scene.scheduler.now + 60, partial(self._resize, site, AMPLE_BYTES)
                )
        for _ in range(chance.choice([0, 0, 5, 12])):
            self._rotate_keys(scene.sites[0])
        scene.scheduler.later(chance.random(), self.strike)

    def strike(self) -> None:
        """One of the larger faults, and the next a while later."""
        if not self._scene.is_calm():
            self._chance.choice(self._kinds)(self._chance.choice(self._scene.sites))
            self._scene.scheduler.later(self._chance.expovariate(0.7), self.strike)

    def strike_follower(self, site: Site, *, is_last: bool) -> None:
        """Between `latest` and its checkpoint, which is the worst moment."""
        if is_last and not self._scene.is_calm() and self._chance.random() < 0.3:
            self._chance.choice([self._kill, self._replace_disk] if self._scene.may_forget else [self._kill])(site)

    def before_publish(self, site: Site, process: Process, topics: Sequence[Topic], message: bytes) -> None:
        self._between_effects(site, process)
        # A simulated job is so small that even the shortest queue that pacing allows can outlast `timeouts.peer`.
        if (queued := site.line.free_at - self._scene.scheduler.now) > TIMEOUTS.peer / 2:
            self._excuses.note_line_trouble(site, queued)
        for topic in topics:
            self._checks.on_publish(site, topic, message)

    def before_disk(self, site: Site, process: Process, operation: str, path: str) -> None:
        if operation == "read" and path.endswith("/archive"):  # The core reads it under its lock, and cannot try again.
            return process.check()
        self._between_effects(site, process)
        if operation == "remove":
            self._space.on_remove(site, path)
        if operation == "written":
            return self._space.on_written(site, path)
        error, part = self._failing.get(site, (0, ""))
        if (
            not error
            and operation == "write"
            and not self._scene.is_calm()
            and self._chance.random() < self._write_rate
        ):
            error = errno.ENOSPC
        if operation == "remove" and not self._scene.is_calm() and self._chance.random() < self._write_rate:
            error, part = errno.EIO, ""
        if (
            operation == "sync"
            and "/in" in path
            and not self._scene.is_calm()
            and self._chance.random() < self._cut_rate
        ):
            self._lose_power(site)
            process.check()
        if site in self._short_of_descriptors and operation == "open" and self._chance.random() < 0.5:
            error, part = errno.EMFILE, ""
        if error and operation in FAILING_OPERATIONS[error] and part in path:
            self.count("disk operation failed", site)
            if operation == "remove":
                self._space.cannot_remove.add(site)
            raise OSError(error, os.strerror(error))

    def _between_effects(self, site: Site, process: Process) -> None:
        process.check()
        if (draw := self._chance.random()) < 0.1:
            process.sleep(draw / 50)  # Another thread gets its turn.
        elif 1 - draw < self._kill_rate and not self._scene.is_calm():
            self._chance.choice([self._kill, self._lose_power])(site)
            process.check()

    def _on_mangled(self, sender: str, topic: Topic) -> None:
        if reader := self._scene.readers.get(topic.name):
            self._excuses.note_interference(sender, reader.party)

    def _lose_power(self, site: Site) -> None:
        self._kill(site)
        scene, fsync = self._scene, self._scene.job.fsync
        if fsync or (scene.may_forget if fsync is None else scene.may_lose_data):
            self.count("power lost", site)
            site.volume.lose_power(self._chance)
            scene.is_unsound |= fsync is False
            if fsync is None:
                self._excuses.lost_power.add(site)

    def _replace_disk(self, site: Site) -> None:
        self._kill(site)
        self.count("disk replaced", site)
        site.volume.clear()
        site.edition *= site is self._scene.sites[0]  # A follower's checkpoint goes with its disk.
        self._excuses.replaced.add(site)

    def _remove_member(self, site: Site) -> None:
        scene, removed = self._scene, self._scene.operators.removed[site.party]
        others, owed = [party for party in scene.job.parties if party != site.party], self._space.creditors_of(site)
        member = self._chance.choice([party for party in others if str(party) in owed] or others)
        if member not in removed:
            self.count("member removed", site)
            removed.add(member)
            if self._chance.random() < 0.3:
                self._kill(site)
            seconds = self._for_a_while(partial(removed.remove, member), longest=3 * TIMEOUTS.peer)
            scene.recovered_at = max(scene.recovered_at, scene.scheduler.now + seconds + 2)  # Until it has reloaded.
            self._excuses.note_removal(site.party, member, seconds)

    def _rotate_keys(self, _: Site) -> None:
        if steps := self._scene.operators.next_steps(self._scene.sites):
            self.count("step of a key rotation")
            self._chance.choice(steps)()
            self._excuses.note_new_keys()

    def _run_out_of_descriptors(self, site: Site) -> None:
        self.count("descriptors ran short", site)
        self._short_of_descriptors.add(site)
        self._for_a_while(partial(self._short_of_descriptors.discard, site), longest=2 * TIMEOUTS.peer)

    def _resize(self, site: Site, capacity: int) -> None:
        site.volume.capacity = self._capacities[site] = capacity

    def _leave(self, site: Site) -> None:
        self.count("party restarted", site)
        site.leave_by = site.leave_by or self._chance.choice(["close", "abort"])

    def _reset(self, site: Site) -> None:
        self.count("connection reset", site)
        self._excuses.note_line_trouble(site, 0)
        site.line.cut()

    def _swallow(self, site: Site) -> None:
        self.count("connection black-holed", site)
        is_noticed = self._chance.random() < 0.7
        self._excuses.note_line_trouble(site, 3 * TIMEOUTS.broker)
        for connection in site.line.connections:
            connection.swallow(is_noticed=is_noticed)
            self._scene.scheduler.later(3 * TIMEOUTS.broker, partial(connection.break_off, "it timed out"))

    def _take_line_down(self, site: Site) -> None:
        self.count("line down", site)
        site.line.is_down = True
        site.line.cut()
        self._excuses.note_line_trouble(site, self._for_a_while(partial(setattr, site.line, "is_down", False)))

    def _refuse(self, site: Site) -> None:
        if site.line.refuses_from == math.inf:
            self.count("publishes refused", site)
            site.line.refuses_from = self._chance.choice([0, 1000])
            began = self._scene.scheduler.now

            def relent() -> None:
                self._checks.on_refusals_ending(site, began)
                site.line.refuses_from = math.inf

            self._excuses.note_line_trouble(site, self._for_a_while(relent, longest=5 * TIMEOUTS.broker))
            if self._chance.random() < 0.5:
                self._scene.scheduler.later(1, partial(self._leave, site))

    def _slow_down(self, site: Site) -> None:
        """The largest message still crosses in a second. That alone is no excuse for calling a peer lost."""
        self.count("line slowed", site)
        direction = self._chance.choice(["upload", "download"])
        setattr(site.line, direction, 8192 * self._scene.job.unit * self._chance.choice([1, 4]))
        usual = site.line.usual_upload if direction == "upload" else math.inf
        self._for_a_while(partial(setattr, site.line, direction, usual), longest=8 * TIMEOUTS.peer)

    def _restart_broker(self, _: Site) -> None:
        self.count("broker wiped" if (is_wiped := self._chance.random() < 0.5) else "broker restarted")
        for site in self._scene.sites:
            self._excuses.note_line_trouble(site, 0)
            site.line.cut()
        self._scene.broker.restart(is_wiped=is_wiped)

    def _fail_disk(self, site: Site) -> None:
        if site not in self._failing:
            parts = ["", "", "/audit/", "/journal", "/in/", "/out/"]
            self._failing[site] = self._chance.choice(list(FAILING_OPERATIONS)), self._chance.choice(parts)
            self._for_a_while(partial(self._failing.pop, site), longest=2 * TIMEOUTS.peer)

    def _fill_disk(self, site: Site) -> None:
        self.count("disk filled", site)
        site.volume.capacity = 0
        self._excuses.short_of_disk.add(site)
        self._for_a_while(
            lambda: self._resize(site, self._capacities.get(site, AMPLE_BYTES)), longest=2 * TIMEOUTS.peer
        )

    def _harm(self, site: Site, *parts: str) -> bool:
        files = site.volume.files
        if paths := [path for path in files if any(part in path for part in parts) and files[path].content]:
            inode = files[path := self._chance.choice(paths)]
            if self._chance.random() < 0.3:
                self.count("file deleted", site)
                del files[path]
            else:
                self.count("bit flipped", site)
                inode.content[self._chance.randrange(len(inode.content))] ^= 1 << self._chance.randrange(8)
        return bool(paths)

    def _harm_outbox(self, site: Site) -> None:
        self._harm(site, self._chance.choice(["/out/", "/bases/"]))

    def _harm_staged(self, site: Site) -> None:
        if self._harm(site, "/in/"):
            self._excuses.has_damaged_values.add(site)

    def _harm_records(self, site: Site) -> None:
        self._scene.is_unsound |= self._harm(site, "/journal", "/archive", "/audit/", "/ledger.db", "/synced")

    def _wipe_state(self, site: Site) -> None:
        self.count("state_dir removed", site)
        self._scene.is_unsound = True
        site.volume.files.clear()
        self._scene.scheduler.later(2 * TIMEOUTS.peer, partial(self._leave, site))

    def _send_nonsense(self, site: Site) -> None:
        self.count("nonsense from a peer", site)
        rogue.send_nonsense(self._scene, self._space, site)

    def _hoard(self, site: Site) -> None:
        self.count("an upload stops for good", site)
        rogue.hoard(self._scene, self._space, site)
