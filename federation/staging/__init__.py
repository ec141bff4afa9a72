"""What a party keeps on disk, in one `area` for each session.

The `journal` holds the transfers' states and the small values, and passes finished transfers on to its `archive`.
Large `values` are files. `syncing` makes it all outlast a power cut, and `recovery` undoes what one has torn.
`migration` opens version 1.

Users import `PlasmaQueue` from here. It lives in `federation.process_queue`.
"""

from queue import Empty, Full

from federation.process_queue.plasma import PlasmaQueue

__all__ = ["Empty", "Full", "PlasmaQueue"]
