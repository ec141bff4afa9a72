"""A value's way out, from the `remote` call until each receiver has acknowledged it."""
