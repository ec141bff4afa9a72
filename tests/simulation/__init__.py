"""`make simulate`: whole federations of the product's own connections, on a simulated machine, under faults.

Only the `tasks` (threads and the clock), the `disk` and the `broker` are replaced. A `job` says what the parties send,
each `site` plays one party's part, `faults` and `operators` interfere, and `checks`, `space` and `audits` judge. That
is a `world` of `connect`, and `runs` has one of `join`. All chance comes from one seed.
"""
