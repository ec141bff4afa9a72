"""`contribute` and `aggregate`. docs/sums.md has the protocol.

Only `calls`, `contributing`, `aggregating` and `asking` send or store anything. The rest is arithmetic, and steps that
turn one message into the next.
"""
