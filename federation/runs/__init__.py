"""A session is used again and again, and each use is a run, with its own values and checkpoints.

`entering` finds the current run, and `joined` is the connection within it. A run's messages name it, and its staging
holds nothing else, so all that the protocol promises of a session holds for each run. `together` is a run that cannot
be resumed.
"""
