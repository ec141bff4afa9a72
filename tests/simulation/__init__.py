"""`make simulate`: whole federations of the product's own connections, on a simulated machine, under faults.

Only the `tasks` (threads and the clock), the `disk` and the `broker` are replaced. A `job` says what the parties send,
and a `program` plays each one's part at its `site`. `faults` and `operators` interfere, and `checks`, `space` and
`audits` judge, given the `excuses`. All of those act on one `scene`. That is a `world` of `connect`, and `runs` has one
of `join`. All chance comes from one seed.

A seed fails if a `get` gives a wrong value or an untyped error, if a sound disk loses what was acknowledged, if
anything leaves unlogged or is acknowledged unsynced, or if a live peer is called lost. It also fails if staging passes
its limits or a queue its window, if a call does not end once the faults have stopped, or if any space is still held at
the end. `runs` says what else fails a world of `join` or of sums. `plants` has faults to put into the product, to show
that these checks find them.
"""
