"""`make soak`: a long job under random faults, in which every value is checked."""
