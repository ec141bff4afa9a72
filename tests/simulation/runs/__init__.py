"""The second kind of world: every party runs the same program with `join`, again and again.

The `manager` of each `service` restarts one of the `programs` whenever it ends. `faults` interfere with each `visit`,
and the `checks` keep a record of what each party was promised. A seed fails in these cases:

- A value is returned in another run.
- `state` is not that of the last `save`, or of one that was cut short.
- What was fetched since that `save` does not come again, or what was fetched before it is kept. A power cut may take a
  value that was not yet acknowledged, unless `staging.fsync` is true.
- A party that has kept its disk enters a run that it has finished, or gives up one that the leader has not.
- Two parties finish a swap with different models, and no party lost its disk in that run.
- A finished run leaves more than an audit log that verifies.
- No new run ends for everyone within five minutes of the last fault.
- A sum does not hold exactly one value of each party that it names, its mean is off, it comes out otherwise after a
  restart, or a site is wrongly told that it was counted.

The operator gets past an error with `fresh` in only three cases: the arbiter or a party to a swap has lost its disk, a
client has lost its own after the arbiter's was full, or a full disk has cost a party what it fetched before its first
`save`. With sums, it may do so after any lost disk.
"""
