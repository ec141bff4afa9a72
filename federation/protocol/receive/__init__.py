"""A value's way in, from its first frame until its space is released."""
