"""What a party keeps on disk, in one `area` for each session.

The `journal` holds the transfers' states and the small values, and passes finished transfers on to its `archive`.
Large `values` are files in a `store`, which the `queue` shares. All of it goes through `disk`. `syncing` makes it
outlast a power cut, and `recovery` undoes what one has torn. `migration` opens what the first release left.
"""

from queue import Empty, Full

from federation.staging.queue.plasma import PlasmaQueue

__all__ = ["Empty", "Full", "PlasmaQueue"]
