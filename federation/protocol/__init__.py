"""Every decision of a connection, with no thread, clock, file or socket.

`core` is the only way in. It takes events and gives `effects`, whose docstring states the order in which a driver must
perform them. What must outlive the process is in `rows` and `notes`, and the `ledger` gathers it into commits.
`parts` puts all of it together.

    send:     sending -> outbox -> window -> scheduler -> messages
    receive:  routing -> inbox -> arrivals -> space

`peers` holds what we know of the others and of our own broker, and `waits` what each blocked call waits for. Each fact
has one owner: a module changes only the fields that it declares, and asks the others to change theirs.

    core                         The connection's life, from open to closed, and its failure.
    ledger                       The next commit, what waits for it, when the next sync is due, and the disk's faults.
    memory                       What a call of several transfers stores and forgets.
    send.sending                 The `remote` calls that are under way.
    send.outbox, send.window     What each peer has yet to acknowledge, and what of that may be in the broker.
    send.slices, send.standing   Which slices are still needed, and the newest superseding value of each name.
    send.scheduler               Each peer's control frames, receipts and batch, and whose turn it is.
    receive.inbox, .arrivals     The values that are on their way in.
    receive.space                The accounts of staging, and the values that are whole.
    receive.losses               The questions that find what a restart has lost.
    receive.repeats              What becomes of two values under one name and tag.
"""
