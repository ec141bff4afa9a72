"""Our broker's entries for the far clusters. They and the tenant serve every job, so they are never removed."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from mq_backends.admin import AdminApi
from mq_backends.base import BackendError, RefusedError
from mq_backends.pulsar.routes import Route, check_names
from mq_backends.settings import Settings

_MISSING, _EXISTS = 404, 409
_LAST_WITHOUT_FAR_ADMIN = 4, 0


class Clusters:
    def __init__(self, admin: AdminApi, settings: Settings) -> None:
        self._admin, self._settings = admin, settings
        self._far_admin_urls: dict[str, str] = {}

    def register(self, routes: dict[str, Route]) -> str:
        """Returns our own cluster's name."""
        check_names(routes, own := self._own_name())
        for site, route in routes.items():
            self._register(site, route)
        path = f"/tenants/{self._settings.tenant}"
        needed = {own, *(route.cluster for route in routes.values())}
        self._admin.call("PUT", path, {"allowedClusters": sorted(needed)}, tolerate=[_EXISTS])
        tenant = self._admin.call("GET", path)
        if not needed <= (allowed := set(tenant["allowedClusters"])):
            self._admin.call("POST", path, tenant | {"allowedClusters": sorted(allowed | needed)})
        return own

    def hint(self, route: Route | None) -> str:
        """What else may keep a link down."""
        with suppress(BackendError):
            if self.calls_far_admin and route and (url := self._far_admin_urls.get(route.cluster)):
                return f"; our broker must also reach that site's admin API at {url}, which is the route's admin_url"
            if self.calls_far_admin:
                return "; our broker must also reach that site's admin API, at the serviceUrl of its cluster"
        return ""

    @cached_property
    def calls_far_admin(self) -> bool:
        """Newer brokers ask the far one about a topic before they replicate it, and cannot even load it otherwise."""
        version = re.match(rb"(\d+)\.(\d+)", self._admin.call("GET", "/brokers/version", decode=bytes))
        return not version or (int(version[1]), int(version[2])) > _LAST_WITHOUT_FAR_ADMIN

    @cached_property
    def _broker_settings(self) -> dict[str, str]:
        return dict(self._admin.call("GET", "/brokers/configuration/runtime"))

    def _own_name(self) -> str:
        if (cluster := self._settings.cluster) is None:
            return self._broker_settings["clusterName"]
        if cluster not in self._admin.call("GET", "/clusters"):
            raise RefusedError(f"our broker knows no cluster named {cluster!r}; check the cluster setting")
        return cluster

    def _register(self, site: str, route: Route) -> None:
        path, is_named = f"/clusters/{route.cluster}", route.former_cluster is None
        if (known := self._admin.call("GET", path, tolerate=[_MISSING])) is None:
            self._admin.call("PUT", path, self._entry(site, route), tolerate=[_EXISTS])
            known = self._admin.call("GET", path)
        self._check(site, route, known)
        if self.calls_far_admin and not known.get(route.admin_key):  # It dates from before the broker's upgrade.
            if is_named and not route.admin_url:  # We write no guess into what may be an operator's entry.
                raise _no_admin_url(site, route)
            known[route.admin_key] = self._entry(site, route)[route.admin_key]
            self._admin.call("POST", path, known)
        self._far_admin_urls[route.cluster] = known.get(route.admin_key) or ""
        if route.former_cluster not in (None, route.cluster):  # What earlier jobs left may still replicate to it.
            former = self._admin.call("GET", path := f"/clusters/{route.former_cluster}", tolerate=[_MISSING])
            if former and (not _has_login(former) or (self.calls_far_admin and not former.get(route.admin_key))):
                self._admin.call("POST", path, self._entry(site, route))

    def _entry(self, site: str, route: Route) -> dict[str, Any]:
        if not route.admin_url and not self.calls_far_admin:
            return route.registration
        if not (admin_url := route.admin_url or route.usual_admin_url):
            raise _no_admin_url(site, route)
        return route.registration | {route.admin_key: admin_url}

    def _check(self, site: str, route: Route, known: dict[str, Any]) -> None:
        if route.url not in (known.get("brokerServiceUrl"), known.get("brokerServiceUrlTls")):
            raise RefusedError(
                f"the cluster of {site} has the same name, {route.cluster!r}, "
                "as one that our broker knows at another address"
            )
        if not _has_login(known) and self._has_login_to_give_away():
            raise RefusedError(
                f"the cluster {route.cluster!r} has no login of its own, so our broker would present its own "
                f"credentials to {site}; leave cluster= out of the route, or give that cluster an "
                "authenticationPlugin and authenticationParameters and restart the broker"
            )
        is_plain = not known.get("brokerServiceUrlTls")
        if is_plain and self.calls_far_admin and self._broker_settings.get("brokerClientTlsEnabled") == "true":
            raise RefusedError(
                "our broker has brokerClientTlsEnabled, and so reaches other clusters only over TLS; "
                f"make broker.routes.{site} a pulsar+ssl:// URL"
            )
        admin_url = known.get(route.admin_key)
        if self.calls_far_admin and admin_url and route.admin_url and admin_url.rstrip("/") != route.admin_url:
            raise RefusedError(
                f"our broker knows the cluster {route.cluster!r} with another admin API than the admin_url of the "
                f"route to {site}; leave cluster= or admin_url= out of the route"
            )

    def _has_login_to_give_away(self) -> bool:
        """To an admin API, a broker presents it even if it asks nobody for a login itself."""
        if self._broker_settings["authenticationEnabled"] == "true":
            return True
        return self.calls_far_admin and bool(self._broker_settings.get("brokerClientAuthenticationParameters"))


def _has_login(cluster: dict[str, Any]) -> bool:
    return all(cluster.get(key) is not None for key in ("authenticationPlugin", "authenticationParameters"))


def _no_admin_url(site: str, route: Route) -> RefusedError:
    example = "https://host:8443" if route.url.startswith("pulsar+ssl") else "http://host:8080"
    return RefusedError(
        f"a broker newer than Pulsar 4.0, as ours is, must reach the admin API of id {site} to replicate to it; "
        f"add that address to broker.routes.{site}, as the option admin_url={example}"
    )
