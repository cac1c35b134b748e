"""Authentication and authorization of requests, and protection against cross-site request forgery."""

import hmac
import ipaddress
from base64 import b64decode
from typing import Literal, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from worker.settings import WebConfig

PUBLIC_PATHS = ("/healthz", "/readyz", "/metrics")
READ_METHODS = ("GET", "HEAD")


class Credentials(NamedTuple):
    user: str = ""
    token: str = ""


class Principal(NamedTuple):
    """The sender of a request. An empty `name` means that each action must state its author."""

    name: str
    role: Literal["viewer", "operator"]
    is_verified: bool = False  # the name is that of a named token, and not the sender's claim


PRINCIPAL_KEY = web.RequestKey("principal", Principal)


def create_auth_middleware(config: WebConfig) -> Middleware:
    """Return a middleware that protects every route except PUBLIC_PATHS, including Faust's own routes."""

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in PUBLIC_PATHS:
            principal = request[PRINCIPAL_KEY] = _authenticate_request(request, config)
            if request.method not in READ_METHODS:
                if _is_cross_site(request):
                    raise web.HTTPForbidden(text="Refused: this request came from another site.")
                if principal.role != "operator":
                    raise web.HTTPForbidden(text=f"An action needs the role operator; {principal.name} is a viewer.")
        return await handler(request)

    return authorize_request


def resolve_author(config: WebConfig, principal: Principal, claimed_name: str) -> str:
    """Return the author of an action. Raises 403 if an unverified name is that of a named token."""
    if principal.is_verified:
        return principal.name
    author = (principal.name or claimed_name).strip()
    if author.casefold() in (name.casefold() for name in config.tokens):
        raise web.HTTPForbidden(text=f"Only the token of {author} can act under that name.")
    return author


def _parse_credentials(request: web.Request) -> Credentials:
    """Parse a Basic or Bearer Authorization header. Absent or malformed parts are empty."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return Credentials(token=value)
    try:
        user, _, token = b64decode(value).decode().partition(":")
    except ValueError:
        return Credentials()
    return Credentials(user, token)


def _authenticate_request(request: web.Request, config: WebConfig) -> Principal:
    """Raise 401 for a wrong token or, if no token is configured, 403 for any host but loopback."""
    credentials = _parse_credentials(request)
    if config.token or config.tokens:
        token = credentials.token.encode(errors="replace")
        for name, entry in config.tokens.items():
            if hmac.compare_digest(token, entry.token.encode()):
                return Principal(name, entry.role, is_verified=True)
        if not (config.token and hmac.compare_digest(token, config.token.encode())):
            raise web.HTTPUnauthorized(
                text="Sign in with your name, and your token as the password.",
                headers={"WWW-Authenticate": 'Basic realm="plantwatch", charset="UTF-8"'},
            )
    # The Host header is checked too, since any site can resolve its own name to loopback (DNS rebinding).
    elif not (_is_loopback(config.host) and _is_loopback(_get_host_name(request))):
        raise web.HTTPForbidden(
            text="The console requires a token on a non-loopback address: set PLANTWATCH_WEB__TOKEN."
        )
    return Principal(credentials.user, "operator")


def _get_host_name(request: web.Request) -> str:
    host = request.headers.get("Host", "")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_cross_site(request: web.Request) -> bool:
    """Browsers send Sec-Fetch-Site to HTTPS and loopback, and Origin with any write. Other clients send neither."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host
