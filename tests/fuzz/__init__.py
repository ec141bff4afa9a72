"""Coverage-guided fuzzing of our parsers. Each module in `targets` has `seeds()` and `check(data)`."""

TARGETS = ("messages", "streams", "pickles", "records")
