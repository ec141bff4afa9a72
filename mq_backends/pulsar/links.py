"""Geo-replication to the other sites, through our own cluster's admin API alone.

Each reader has a namespace of the same name on every cluster that talks to it. On a sender's cluster it
replicates to the reader's cluster only, and on the reader's to nowhere. These namespaces create no topic on
demand: messages wait on the sender's cluster until the reader is there, and cannot bring back what it removed.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mq_backends.admin import AdminApi
from mq_backends.base import BackendError, RefusedError
from mq_backends.pulsar.clusters import Clusters
from mq_backends.pulsar.naming import namespace_of, path_of
from mq_backends.pulsar.routes import Route
from mq_backends.settings import Replication, Settings, Topic

_MISSING, _EXISTS = 404, 409
_CROSSING_SECONDS, _CONNECTING_SECONDS = 4.0, 1.0
_CONTENTION_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Links:
    def __init__(self, admin: AdminApi, settings: Settings, replication: Replication, routes: dict[str, Route]) -> None:
        self._admin, self._settings, self._routes = admin, settings, routes
        self._far_topics, self._owner = replication.far_topics, replication.owner
        self.is_managed = replication.manage_links
        self._occasional: set[Topic] = set()
        self._clusters = Clusters(admin, settings)
        if self.is_managed:
            if unrouted := {topic.site for topic in self._far_topics} - routes.keys():
                raise RefusedError(f"there is no route to {min(unrouted)}")
            self._cluster = self._clusters.register(routes)
            # An operator cannot grant rights on namespaces that come and go, so ours inherit those of a lasting one.
            model = f"/namespaces/{settings.tenant}/{settings.namespace}/permissions"
            self._permissions = admin.call("GET", model, tolerate=[_MISSING]) or {}
            for namespace, topics in self._by_namespace(self._far_topics).items():
                self._create_outbound(namespace, topics)

    def create_local(self, topic: Topic) -> None:
        """A topic whose reader is on our cluster."""
        if self.is_managed:
            self._create_namespace(namespace_of(topic, self._settings), [self._cluster])
            self._admin.call("PUT", f"/{path_of(topic, self._settings)}", tolerate=[_EXISTS])

    def create_occasional(self, topic: Topic) -> None:
        """A far topic that is mostly absent. Made in advance, its replicator would fail and retry all job long."""
        if self.is_managed:
            self._admin.call("PUT", f"/{path_of(topic, self._settings)}", tolerate=[_EXISTS])
            self._occasional.add(topic)

    def is_down(self, topic: Topic, *, with_backlog: bool = False) -> bool:
        state = self._state_of(topic)
        return not state.get("connected") and bool(state.get("replicationBacklog") or not with_backlog)

    def reload(self, topic: Topic) -> None:
        self._admin.call("PUT", f"/{path_of(topic, self._settings)}/unload")

    def describe(self, topic: Topic) -> str:
        route = self._routes.get(topic.site)
        link = f"the link to id {topic.site} at {route.url}" if route else f"the link to id {topic.site}"
        try:
            state = self._state_of(topic)
        except BackendError as error:
            return f"the state of {link} is unknown: {error}"
        if not state:
            return f"{link} is missing: {namespace_of(topic, self._settings)} is not replicated"
        if state["connected"]:
            return f"{link} is connected, with a backlog of {state['replicationBacklog']}"
        return (
            f"{link} is disconnected, with a backlog of {state['replicationBacklog']}: "
            "the route is wrong, that broker is down or refuses ours, or the party has not connected to it"
            f"{self._clusters.hint(route)}"
        )

    def remove(self, topics: Sequence[Topic], *, outbound: bool) -> None:
        for namespace, own_topics in self._by_namespace(topics).items():
            self._delete_namespace(namespace, if_only=own_topics)
        if outbound:
            began = time.monotonic()
            for namespace, far_topics in self._by_namespace(self._far_topics).items():
                self._let_cross(self._in_use(far_topics), began)
                self._admin.call("DELETE", f"/namespaces/{namespace}/property/{self._owner}", tolerate=[_MISSING])
                if self._admin.call("GET", f"/namespaces/{namespace}/properties", tolerate=[_MISSING]) == {}:
                    self._delete_namespace(namespace)

    def _create_outbound(self, namespace: str, topics: Sequence[Topic]) -> None:
        clusters = [self._cluster, self._routes[topics[0].site].cluster]
        deadline = time.monotonic() + _CONTENTION_SECONDS
        while True:
            try:
                if self._clusters.calls_far_admin:
                    # Left to make its own system topic, such a broker asks the far one first, and loads no topic
                    # of the namespace until it has an answer. The far one may be down as yet.
                    self._create_namespace(namespace, [self._cluster])
                    self._admin.call("PUT", f"/persistent/{namespace}/__change_events", tolerate=[_EXISTS])
                else:
                    self._create_namespace(namespace, clusters)
                # Parties of our site share the namespace. Each signs it, and the last to leave deletes it.
                self._admin.call("PUT", f"/namespaces/{namespace}/property/{self._owner}/true")
                # It may be left from an attempt with another route.
                self._admin.call("POST", f"/namespaces/{namespace}/replication", clusters)
                for topic in self._in_use(topics):
                    self._admin.call("PUT", f"/{path_of(topic, self._settings)}", tolerate=[_EXISTS])
                return
            except BackendError as error:  # One of them may be deleting it just now.
                _pause_or_raise(error, deadline)

    def _create_namespace(self, namespace: str, clusters: list[str]) -> None:
        policies = {
            "replication_clusters": clusters,
            "auth_policies": {"namespace_auth": self._permissions},
            "bundles": {"numBundles": 1},
            "autoTopicCreationOverride": {"allowAutoTopicCreation": False},
            "autoSubscriptionCreationOverride": {"allowAutoSubscriptionCreation": True},
            "inactive_topic_policies": {
                "inactiveTopicDeleteMode": "delete_when_no_subscriptions",
                "maxInactiveDurationSeconds": 60,
                "deleteWhileInactive": False,
            },
            "deduplicationEnabled": False,
        }
        self._admin.call("PUT", f"/namespaces/{namespace}", policies, tolerate=[_EXISTS])

    def _delete_namespace(self, namespace: str, if_only: Sequence[Topic] = ()) -> None:
        """Step by step, since a broker does not allow the forced kind by default.

        Given `if_only`, a topic that is not among those stays, and the namespace with it.
        """
        deadline = time.monotonic() + _CONTENTION_SECONDS
        while True:
            try:
                if (policies := self._admin.call("GET", f"/namespaces/{namespace}", tolerate=[_MISSING])) is None:
                    return
                if len(policies["replication_clusters"]) > 1:
                    self._admin.call("POST", f"/namespaces/{namespace}/replication", [self._cluster])
                present = {each.replace("://", "/") for each in self._admin.call("GET", f"/persistent/{namespace}")}
                doomed = present & {path_of(topic, self._settings) for topic in if_only} if if_only else present
                for path in doomed:
                    self._await_replicators_gone(path, deadline)
                    self._admin.call("DELETE", f"/{path}?force=true", tolerate=[_MISSING])
                if doomed == present:
                    self._admin.call("DELETE", f"/namespaces/{namespace}")
                return
            except BackendError as error:  # Another party of our site may be deleting it too.
                _pause_or_raise(error, deadline)

    def _await_replicators_gone(self, path: str, deadline: float) -> None:
        """A topic that is deleted while the broker removes its replicator stays half deleted for good."""
        while self._replicators_of(path):
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _let_cross(self, topics: Sequence[Topic], began: float) -> None:
        for topic in topics:
            with suppress(BackendError):
                while (state := self._state_of(topic)).get("replicationBacklog"):
                    if time.monotonic() - began > (_CROSSING_SECONDS if state["connected"] else _CONNECTING_SECONDS):
                        break
                    time.sleep(_POLL_SECONDS)

    def _state_of(self, topic: Topic) -> dict[str, Any]:
        return next(iter(self._replicators_of(path_of(topic, self._settings))), {})

    def _replicators_of(self, path: str) -> list[dict[str, Any]]:
        """Newer brokers also list those of other clusters that write to the topic."""
        stats = self._admin.call("GET", f"/{path}/stats", tolerate=[_MISSING]) or {}
        return [each for each in stats.get("replication", {}).values() if not each.get("inboundConnection")]

    def _in_use(self, topics: Sequence[Topic]) -> list[Topic]:
        return [topic for topic in topics if not topic.is_occasional or topic in self._occasional]

    def _by_namespace(self, topics: Sequence[Topic]) -> dict[str, list[Topic]]:
        groups: dict[str, list[Topic]] = {}
        for topic in topics:
            groups.setdefault(namespace_of(topic, self._settings), []).append(topic)
        return groups


def _pause_or_raise(error: BackendError, deadline: float) -> None:
    if isinstance(error, RefusedError) or time.monotonic() > deadline:
        raise error
    time.sleep(4 * _POLL_SECONDS)
