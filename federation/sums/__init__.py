"""`contribute` and `aggregate`. docs/sums.md has the protocol.

`calls` leads to `contributing` at a site, and to `aggregating`, `totals`, `rounds` and `asking` at the arbiter. Only
those send or store anything. The rest is arithmetic, and steps that turn one message into the next.
"""
