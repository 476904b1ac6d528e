"""Whom the router takes for an admin, and where an admin's key may go."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfabric import KVFabricError
from kvfabric.bench.serve.driver import measure
from kvfabric.bench.serve.workloads import chat
from kvfabric.router.admin.client import RouterClient
from kvfabric.router.admin.controller import ACTIONS
from kvfabric.router.api.overload import Admission
from kvfabric.router.http.callers import derived_admin_key
from kvfabric.router.http.client import HttpClient
from kvfabric.router.options import RouterOptions
from kvfabric.router.server import build_app
from tests.router.walk import ROUTES
from tests.router.workers import MODEL

PROXIED = {"x-forwarded-for": "10.0.0.1"}


async def test_every_route_is_classified(membership):
    """A new route goes into `ROUTES`, and each kind of caller then tries it."""
    app = build_app(membership, {MODEL: None}, HttpClient(), RouterOptions(), Admission(1))
    registered = {
        f"{route.method} {path}": route.audience.name
        for pattern, route in app.routes.items()
        for path in ([f"/cache/{each}" for each in ACTIONS] if pattern == "/cache/*" else [pattern])
    }
    assert registered == {route: name for name, routes in ROUTES.items() for route in routes}


async def test_only_this_machines_programs_and_tunnels_are_admins_without_a_key(router):
    tunnel = "localhost:18000"
    for headers, status in [
        ({}, 200),
        ({"host": tunnel}, 200),
        ({"host": "[::1]:1", "authorization": "Bearer the-key-of-vllm"}, 200),
        ({"host": tunnel, "origin": f"http://{tunnel}", "sec-fetch-site": "same-origin"}, 200),
        ({"sec-fetch-site": "none"}, 200),
        ({"forwarded": "for=127.0.0.1"}, 401),
        ({"via": "1.1 proxy"}, 401),
        ({"x-real-ip": "127.0.0.1"}, 401),
        ({"x-forwarded-proto": "https"}, 401),
        ({"cf-connecting-ip": "10.0.0.1"}, 401),
        ({"host": "localhost.a.example"}, 401),
        ({"host": "127.0.0.1.a.example"}, 401),
        ({"host": "[::1"}, 401),
        ({"origin": "http://a.example", "sec-fetch-site": "same-origin"}, 401),
        ({"origin": "null"}, 403),
        ({"host": tunnel, "origin": "http://localhost:8888"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ]:
        response = await router.get("/status", headers=headers)
        assert response.status_code == status, headers
        assert ("www-authenticate" in response.headers) == (status == 401)


async def test_nginx_is_no_admin_even_if_it_adds_no_header(router):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.base_url.port)
    writer.write(b"GET /status HTTP/1.0\r\nHost: 127.0.0.1:8000\r\nConnection: close\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 401")
    writer.close()


async def test_the_derived_key_is_an_admins_from_anywhere(router):
    headers = PROXIED | {"authorization": f"Bearer {derived_admin_key()}", "host": "a.example"}
    assert (await router.get("/status", headers=headers)).status_code == 200


async def test_a_key_that_is_given_is_never_replaced_by_the_derived_one(router_with, tmp_path):
    (tmp_path / "keys").write_text('[tenants]\nacme = " the key of the tenant "')
    url = str((await router_with(api_keys=str(tmp_path / "keys"))).base_url)
    assert (await asyncio.to_thread(RouterClient(url).status))["workers"] == []
    for key, cause in (("the key of the tenant", "needs an admin key"), ("misspelt", "or wrong")):
        with pytest.raises(KVFabricError, match=cause):
            await asyncio.to_thread(RouterClient(url, key).status)


async def test_another_server_gets_no_derived_key_and_its_password_is_not_shown(membership):
    async def refuse(request):
        seen.append(str(request.headers))
        return web.Response(status=401, headers={"www-authenticate": "Bearer"})

    seen, app = [], web.Application()
    app.router.add_get("/status", refuse)
    async with Server(app, host="127.0.0.1") as server:
        address = f"127.0.0.1:{server.port}"
        for start in ("http://ops:hunter2", "ops:hunter2@x", "ftp://ops:hunter2/"):
            with pytest.raises(KVFabricError) as refusal:
                await asyncio.to_thread(lambda: RouterClient(f"{start}@{address}").status())  # noqa: B023
            assert address in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert len(seen) == 2 and derived_admin_key() not in str(seen)


async def test_a_benchmark_sends_our_key_only_to_a_router(router_with, tmp_path, monkeypatch):
    async def refuse(request):
        seen.append(request.headers.get("authorization"))
        return web.Response(status=401)

    monkeypatch.setenv("KVFABRIC_API_KEY", "the key of the tenant")
    (tmp_path / "keys").write_text('[tenants]\nacme = "the key of the tenant"')
    ours = str((await router_with(api_keys=str(tmp_path / "keys"))).base_url)
    plan = chat(1, 1, 1, 1, 1)
    row = await measure("", ours, plan, 1, False, lambda: None, "the key of others")
    assert "No worker has joined" in row.first_error

    seen, app = [], web.Application()
    app.router.add_route("*", "/{path:.*}", refuse)
    async with Server(app, host="127.0.0.1") as server:
        for key in (None, "the key of others"):
            await measure("", f"127.0.0.1:{server.port}", plan, 1, False, lambda: None, key)
    assert seen == [None, None, None, "Bearer the key of others"]
