"""A queue between processes, with no server.

`plasma` is the interface. Each of its `items` is a file in one of its `folders`, and comes out mapped.
Their order is in the shared `state`, which also knows the `consumers` that have yet to call `task_done`.
"""
