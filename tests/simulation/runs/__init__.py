"""The second kind of world: every party runs the same program with `join`, again and again.

The `manager` of each `service` restarts one of the `programs` whenever it ends. `faults` interfere with each `visit`,
and the `checks` keep a record of what each party was promised.
"""
