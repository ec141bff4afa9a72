"""Files, for all that fedbus keeps: staging, the audit log and the queue between processes.

Everything goes through `disk`. A `store` holds files that are written once, and read through a `mapping`. `appending`
grows a file of checked `records`. `folders` last while a process holds them.
"""
