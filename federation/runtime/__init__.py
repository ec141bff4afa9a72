"""Performs the protocol's effects, with threads, a clock, a disk and a broker. It decides nothing itself.

    remote: shortcut or upload -> driver -> publisher -> link -> broker
    get:    broker -> link -> reader -> driver -> download

`endpoint` puts these together and takes them apart. `driver` holds the one lock, under which only the core runs:
encoding, hashing, signing, sealing, files and the broker are all outside it. `background` is the connection's own
thread, which also does the `upkeep`. `system` is the way to the machine, and `tasks` runs the same calls for asyncio.
`status`, `probing` and `cleanup` serve the commands that work beside a connection or after it.
"""

import logging

log = logging.getLogger("federation")
