"""What travels between parties, with no I/O, threads or clock.

A value is one byte stream. `slicing` cuts it into `frames`, and `statement` is what both ends sign of it. `envelope`
wraps frames into a broker message, which `sealing` protects.
"""
