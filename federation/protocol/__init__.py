"""Every decision of a connection, with no thread, clock, file or socket.

`core` takes events and gives `effects`, whose docstring states the order in which a driver must perform them.

    sending:    outbox -> window -> scheduling
    receiving:  inbox -> arrival -> space -> fetching

`bases` knows the earlier values that later ones can refer to, and `choosing` serves `latest` and `incoming`.
`peers` and `broker` hold what we know of the others and of our own broker. A call that blocks is a `waiting.Wait`,
which ends with a reason once it has become hopeless. What must outlive the process is in `rows`.
"""
