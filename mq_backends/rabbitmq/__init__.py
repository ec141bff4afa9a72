"""RabbitMQ. pika reads the URL and encodes AMQP's methods, and `connection` moves the frames."""

from mq_backends.rabbitmq.backend import RabbitBackend

__all__ = ["RabbitBackend"]
