"""What a namespace's policies must allow, and which of them lose messages."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import pulsar

from mq_backends.admin import AdminApi
from mq_backends.base import RefusedError, Risk
from mq_backends.pulsar.connecting import translated

_EVICTION = "consumer_backlog_eviction"
_HIDDEN = 401, 403, 404


def check_namespace(client: pulsar.Client, namespace: str) -> None:
    """A look-up proves that it exists and is open to us. The name is new, since a partitioned one stays so."""
    with translated(namespace):
        partitions = client.get_topic_partitions(address := f"persistent://{namespace}/fedbus-{secrets.token_hex(8)}")
    if partitions != [address]:
        command = f"pulsar-admin namespaces set-auto-topic-creation {namespace} --enable --type non-partitioned"
        raise RefusedError(f"{namespace} creates partitioned topics, which keep no order; to change that: {command}")


def check_topic(client: pulsar.Client, address: str) -> None:
    with translated(address):
        if client.get_topic_partitions(address) != [address]:
            command = f"pulsar-admin topics delete-partitioned-topic {address}"
            raise RefusedError(f"{address} is partitioned, and so keeps no order; to remove it: {command}")


def policy_risks(admin: AdminApi, namespaces: Iterable[str]) -> list[Risk]:
    """Only a superuser sees the broker's defaults."""
    defaults = admin.call("GET", "/brokers/configuration/runtime", tolerate=_HIDDEN) or {}
    risks: dict[Risk, None] = {}
    for namespace in namespaces:
        policies = admin.call("GET", f"/namespaces/{namespace}", tolerate=[404]) or {}
        for loss, change in _losses(policies, defaults):
            risks[Risk(f"the namespace {loss}", f"have the broker's operator {change}")] = None
    return list(risks)


def _losses(policies: dict[str, Any], defaults: dict[str, str]) -> Iterator[tuple[str, str]]:
    def number(key: str, default_key: str) -> int:
        return int(defaults.get(default_key) or 0 if policies.get(key) is None else policies[key])

    if (seconds := number("message_ttl_in_seconds", "ttlDurationDefaultInSeconds")) > 0:
        yield f"drops a message that has waited {seconds} s", "set its message TTL to 0"
    if (minutes := number("subscription_expiration_time_minutes", "subscriptionExpirationTimeMinutes")) > 0:
        yield f"deletes a subscription that nobody has read for {minutes} min", "set its subscription expiry to 0"
    actions = [quota["policy"] for quota in policies.get("backlog_quota_map", {}).values()]
    if _EVICTION in (actions or [defaults.get("backlogQuotaDefaultRetentionPolicy")]):
        yield "drops the oldest messages of a full backlog", "give its backlog quota the policy producer_request_hold"
