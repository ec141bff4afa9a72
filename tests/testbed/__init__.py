"""Private brokers on loopback, for the tests and the benchmarks. Not part of the distribution."""
