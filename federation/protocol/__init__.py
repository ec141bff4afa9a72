"""Every decision of a connection, with no thread, clock, file or socket.

`core` is the only way in. It takes events and gives `effects`, whose docstring states the order in which a driver must
perform them. What must outlive the process is in `rows` and `notes`, and the `ledger` gathers it into commits.
`parts` puts all of it together.

    send:     sending -> outbox -> window -> scheduler -> messages
    receive:  routing -> inbox -> arrivals -> space

`peers` holds what we know of the others and of our own broker, and `waits` what each blocked call waits for. Each fact
has one owner: a module changes only the fields that it declares, and asks the others to change theirs.
"""
