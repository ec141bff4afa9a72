"""RabbitMQ's management API, and what it tells of a broker's set-up."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mq_backends.admin import AdminApi
from mq_backends.base import Risk
from mq_backends.rabbitmq.naming import quoted_virtual_host
from mq_backends.settings import Settings, login_of

_ADVICE = "have the broker's operator keep the queues named fedbus-* out of that policy"


def management_api(settings: Settings) -> AdminApi | None:
    if settings.admin_url is None:
        return None
    login = ":".join(login_of(settings.admin_url) or login_of(settings.url) or ("guest", "guest"))
    return AdminApi(settings.admin_url, settings.tls, lambda: f"Basic {base64.b64encode(login.encode()).decode()}")


def policy_risks(admin: AdminApi, settings: Settings, queues: Sequence[str]) -> list[Risk]:
    """The patterns are matched here, since the queues need not exist yet."""
    vhost = quoted_virtual_host(settings.url)
    lists = [admin.call("GET", f"/api/{kind}/{vhost}") for kind in ("policies", "operator-policies")]
    risks: dict[Risk, None] = {}
    for queue in queues:
        policies = [policy for each in lists for policy in _strongest(each, queue, settings.queue_type)]
        effective = {key: value for policy in policies for key, value in policy["definition"].items()}
        for policy in policies:
            for loss in _losses(policy["definition"], effective):
                risks[Risk(f"the policy {policy['name']!r} {loss}", _ADVICE)] = None
    return list(risks)


def _strongest(policies: Sequence[Any], queue: str, queue_type: str) -> list[Any]:
    """RabbitMQ applies the one of the highest priority, and any one of several that tie."""
    kinds = "all", "queues", f"{queue_type}_queues"
    matching = [each for each in policies if each["apply-to"] in kinds and _may_match(each["pattern"], queue)]
    highest = max((each["priority"] for each in matching), default=0)
    return [each for each in matching if each["priority"] == highest]


def _may_match(pattern: str, queue: str) -> bool:
    try:
        return bool(re.search(pattern, queue))
    except re.error:  # Erlang knows a few constructs that Python does not.
        return True


def _losses(definition: Mapping[str, Any], effective: Mapping[str, Any]) -> Iterator[str]:
    if "message-ttl" in definition:
        yield f"drops a message that has waited {definition['message-ttl'] / 1000:g} s (message-ttl)"
    if "expires" in definition:
        yield f"deletes a queue that nobody has read for {definition['expires'] / 1000:g} s (expires)"
    if definition.keys() & {"max-length", "max-length-bytes"} and effective.get("overflow", "drop-head") == "drop-head":
        yield "drops the oldest messages of a full queue (drop-head)"
    if effective.get("delivery-limit", -1) >= 0 and "delivery-limit" in definition:
        yield f"drops a message that was delivered {definition['delivery-limit']} times (delivery-limit)"
