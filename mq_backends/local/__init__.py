"""The embedded bus: processes on one machine meet in a folder, with no server."""

from mq_backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
