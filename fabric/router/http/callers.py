"""Who calls the router, and whom each route is for."""

from enum import Enum, auto
from typing import NamedTuple

from kvfabric.base.secret import admin_key, control_secret

CHALLENGE = 'Bearer realm="kvfabric"'
"""A router's 401 has this as its `WWW-Authenticate`, and no other server's does."""
ADMIN = "admin"
"""With API keys, an admin's own prompts are cached under this tenant."""


def derived_admin_key() -> str | None:
    """Return the admin key that every router with this process's secret accepts, if it has one."""
    secret = control_secret()
    return secret and admin_key(secret)


class Role(Enum):
    """What a request has proved about its sender."""

    STRANGER = auto()
    """This has proved nothing, to a router without API keys."""
    TENANT = auto()
    SCRAPER = auto()
    """This has the key for the metrics."""
    ADMIN = auto()


class Audience(Enum):
    """The roles that may call a route. Every route names one where it is registered."""

    ANYONE = ()
    """Nothing is checked, so the route must tell nothing of the traffic, and change nothing."""
    CLIENTS = Role.STRANGER, Role.TENANT, Role.ADMIN
    SCRAPERS = Role.STRANGER, Role.SCRAPER, Role.ADMIN
    """With API keys a tenant is not among these, because the metrics name the others."""
    TENANTS = Role.TENANT, Role.ADMIN
    ADMINS = (Role.ADMIN,)


class Caller(NamedTuple):
    """Who sent a request."""

    role: Role
    tenant: str | None = None

    @property
    def is_admin(self) -> bool:
        """Whether the caller may see and change everything."""
        return self.role is Role.ADMIN


STRANGER = Caller(Role.STRANGER)
