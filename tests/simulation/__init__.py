"""`make simulate`: whole federations of the product's own connections, on a simulated machine, under faults.

Only the `tasks` (threads and the clock), the `disk` and the `broker` are replaced. A `job` says what the parties send,
and a `program` plays each one's part at its `site`. `faults` and `operators` interfere, and `checks`, `space` and
`audits` judge, given the `excuses`. All of those act on one `scene`. That is a `world` of `connect`, and `runs` has one
of `join`. All chance comes from one seed.
"""
