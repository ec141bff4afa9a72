"""What a party keeps on disk, in one `area` for each session.

The `journal` holds the transfers' states and the small values, and passes finished transfers on to its `archive`.
Large `values` are files. `syncing` makes it all outlast a power cut, and `recovery` undoes what one has torn.
`migration` opens version 1.

An area is the folder `state_dir/staging/<session>-<role>-<id>-<fingerprint>/`, with these entries:

    journal              Unfinished transfers, and the values of up to 64 KiB that fit one message. It is compacted
                         when most of it is out of date.
    synced               How much of the journal and of the audit log is known to be on the disk.
    archive              Each finished transfer, so that its name and tag are remembered without taking memory.
    in/                  A file for each larger received value, and for each sum's total. Slices that an engine's
                         workers received wait in a `.pieces` folder beside it until `get`.
    out/                 A file for each unacknowledged slice, and for each slice of the newest superseding values.
    bases/               Acknowledged slices that patches may refer to. It is emptied at `close` and at `connect`.
    spool/, scratch/     What an engine's workers have just received, and what they are about to send.
    checkpoint.<number>  What a run last saved, as a value stream. A row of the journal names it, with its checksum.
    party-<fingerprint>  The mark by which a party finds the folders of its other sessions.
    lock, held           The lock that keeps a second connection out, and the one that onlookers may try.
    status.json          What the running connection last posted for `fedbus status`.
    ledger.db            An empty SQLite database that states the folder's version.

`state_dir/audit/` has each area's log, under the same name and with the ending `.tfrecord`. `state_dir/pins/` has hard
links to the values that an engine still reads. Both outlast `destroy`.

Users import `PlasmaQueue` from here. It lives in `federation.process_queue`.
"""

from queue import Empty, Full

from federation.process_queue.plasma import PlasmaQueue

__all__ = ["Empty", "Full", "PlasmaQueue"]
