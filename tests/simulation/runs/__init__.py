"""The second kind of world: every party runs the same program with `join`, again and again.

Each `service` restarts one of the `programs` whenever it ends, `faults` interfere, and the `checks` keep a record of
what each party was promised.
"""
