"""The party's end of `fedbus relay`. `protocol` says what the two ends exchange."""

from mq_backends.https.backend import RelayBackend

__all__ = ["RelayBackend"]
