"""`check` raises, hangs or crashes only if the parser has a fault."""
