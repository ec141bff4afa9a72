"""What we know of the other parties, and of our own broker."""
