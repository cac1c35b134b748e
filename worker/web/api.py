"""The JSON API. One table of endpoints yields both the routes and the OpenAPI document."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta

from worker.errors import InvalidInputError
from worker.monitoring.messages import Command
from worker.readings import get_current_timestamp
from worker.services import event_log, fleet, model_overview, series
from worker.services.actions import ActionRequest, ModelRequest
from worker.services.event_log import Page
from worker.web.backend import SERVICE_ERRORS, Backend, get_error_status
from worker.web.openapi import API_PREFIX, IDEMPOTENCY_HEADER, Endpoint, ErrorResponse, build_openapi_document
from worker.web.parameters import parse_parameters

RESPONSE_HEADERS = frozendict({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})


class AssetKey(msgspec.Struct, frozen=True):
    asset: str


class EpisodeKey(msgspec.Struct, frozen=True):
    id: str


class FindingKey(msgspec.Struct, frozen=True):
    id: Annotated[int, Meta(ge=0, le=event_log.MAX_ROW_ID)]


class ModelKey(AssetKey, frozen=True):
    version: Annotated[int, Meta(ge=1, le=2**31 - 1)]


class AssetSeriesQuery(series.SeriesQuery, frozen=True, kw_only=True):
    asset: str


def list_assets(backend: Backend, query: fleet.AssetQuery) -> fleet.FleetPage:
    """List the assets with their present status, the worst first."""
    return fleet.query_fleet(backend.engine, backend.settings.alerting, get_current_timestamp(), query)


def get_asset(backend: Backend, key: AssetKey) -> fleet.AssetStatus:
    """Get an asset's present status."""
    return fleet.get_asset_status(backend.engine, backend.settings.alerting, get_current_timestamp(), key.asset)


def get_series(backend: Backend, query: AssetSeriesQuery) -> series.AssetSeries:
    """Get an asset's scores, readings and expected values, downsampled with their extremes kept."""
    return series.load_series(backend.engine, get_asset(backend, AssetKey(query.asset)), query, get_current_timestamp())


def list_episodes(backend: Backend, query: event_log.EpisodeQuery) -> Page[event_log.EpisodeRecord]:
    """List episodes, the newest first."""
    return event_log.query_episodes(backend.engine, query)


def get_episode(backend: Backend, key: EpisodeKey) -> event_log.EpisodeDetails:
    """Get an episode with its actions and findings."""
    return event_log.describe_episode(backend.engine, key.id, get_current_timestamp())


def list_audits(backend: Backend, query: event_log.AuditQuery) -> Page[event_log.AuditRecord]:
    """List the latest revision of each window's audit, the newest first."""
    return event_log.query_audits(backend.engine, query)


def list_findings(backend: Backend, query: event_log.FindingQuery) -> Page[event_log.FindingRecord]:
    """List the findings of the latest audit revisions, the newest first."""
    return event_log.query_findings(backend.engine, query)


def get_finding(backend: Backend, key: FindingKey) -> event_log.FindingRecord:
    """Get a finding."""
    return event_log.get_finding(backend.engine, key.id)


def list_models(backend: Backend, query: model_overview.ModelQuery) -> Page[model_overview.ModelVersion]:
    """List model versions by asset, the newest first."""
    return model_overview.query_models(backend.engine, query)


def get_model(backend: Backend, key: ModelKey) -> model_overview.ModelDetails:
    """Get a model version with what its training inferred."""
    return model_overview.describe_model(backend.engine, key.asset, key.version)


def list_holds(backend: Backend, query: model_overview.AssetListQuery) -> Page[model_overview.RetrainingHold]:
    """List the assets whose last retraining was held, or failed, before it had a candidate."""
    return model_overview.query_holds(backend.engine, query)


def list_actions(backend: Backend, query: event_log.ActionQuery) -> Page[event_log.ActionRecord]:
    """List the recorded actions of operators, the newest first."""
    return event_log.query_actions(backend.engine, query)


READ_FUNCTIONS: frozendict[str, Callable[[Backend, Any], object]] = frozendict(
    {
        "/assets": list_assets,
        "/assets/{asset}": get_asset,
        "/assets/{asset}/series": get_series,
        "/assets/{asset}/models/{version}": get_model,
        "/episodes": list_episodes,
        "/episodes/{id}": get_episode,
        "/audits": list_audits,
        "/findings": list_findings,
        "/findings/{id}": get_finding,
        "/models": list_models,
        "/holds": list_holds,
        "/actions": list_actions,
    }
)
ENDPOINTS = (
    *(Endpoint.from_function(path, function) for path, function in READ_FUNCTIONS.items()),
    Endpoint(
        "post",
        "/actions",
        "submit_action",
        "Publish an action. It takes effect, and is listed, once a worker has read it.",
        ActionRequest,
        Command,
        status=202,
    ),
    Endpoint(
        "post",
        "/model-changes",
        "change_model",
        "Promote or roll back a model, and get the version that is then in use.",
        ModelRequest,
        model_overview.ModelVersion,
    ),
)


def create_api_routes(backend: Backend) -> list[web.RouteDef]:
    routes = [web.get(f"{API_PREFIX}/openapi.json", _handle_openapi)]
    for endpoint in ENDPOINTS:
        # aiohttp's default pattern would reject a name that contains a brace.
        path = API_PREFIX + endpoint.path.replace("}", ":[^/]+}")
        handler = _handle_read if endpoint.method == "get" else _handle_write
        routes.append(web.route(endpoint.method, path, partial(handler, backend, endpoint)))
    return routes


@web.middleware
async def convert_api_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer every failed API request with JSON, including one that authentication or routing refused."""
    if not request.path.startswith(f"{API_PREFIX}/"):
        return await handler(request)
    try:
        return await handler(request)
    except SERVICE_ERRORS as error:
        return create_json_response(ErrorResponse(str(error)), get_error_status(error))
    except web.HTTPError as error:
        response = create_json_response(ErrorResponse(error.text or error.reason), error.status)
        response.headers.update(
            {name: error.headers[name] for name in ("WWW-Authenticate", "Allow") if name in error.headers}
        )
        return response


def create_json_response(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json", headers=RESPONSE_HEADERS)


async def _handle_read(backend: Backend, endpoint: Endpoint, request: web.Request) -> web.Response:
    query = parse_parameters([*request.query.items(), *request.match_info.items()], endpoint.request_type)
    read = READ_FUNCTIONS[endpoint.path]
    return await backend.run_read(lambda: create_json_response(read(backend, query)), is_series=read is get_series)


async def _handle_write(backend: Backend, endpoint: Endpoint, request: web.Request) -> web.Response:
    try:
        body = msgspec.json.decode(await request.read(), type=endpoint.request_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"invalid request body: {error}") from None
    result = await backend.submit_request(request, body, request.headers.get(IDEMPOTENCY_HEADER, ""))
    return create_json_response(result, endpoint.status)


async def _handle_openapi(_: web.Request) -> web.Response:
    return create_json_response(build_openapi_document(ENDPOINTS))
