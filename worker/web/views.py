"""The content of the console's pages. A view runs in a thread, and returns a template name and its context.

The templates take the records that the API encodes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from worker.readings import get_current_timestamp
from worker.services import event_log, fleet, model_overview
from worker.services.event_log import ActionQuery, AuditQuery, EpisodeQuery, FindingQuery
from worker.services.model_overview import AssetListQuery, ModelQuery
from worker.web import api
from worker.web.backend import Backend
from worker.web.parameters import parse_parameters

type QueryParameters = Mapping[str, str]
type PageContent = tuple[str, dict[str, Any]]
type ViewFunction = Callable[[Backend, QueryParameters], PageContent]

PREVIEW_LIMIT = 10  # for a page's secondary lists, each of which links to the whole list
MAX_INITIAL_CHARTS = 4


def build_fleet_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    query = _parse_query(parameters, fleet.AssetQuery)
    return "fleet.html", {
        "query": query,
        "page": api.list_assets(backend, query),
        "severities": {state: severity for severity, state in reversed(fleet.STATE_BY_SEVERITY.items())},
        "recent_episodes": api.list_episodes(backend, EpisodeQuery(limit=PREVIEW_LIMIT)).items,
    }


def build_asset_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    asset = parameters.get("name", "")
    status = api.get_asset(backend, api.AssetKey(asset))
    open_episodes = event_log.load_episodes(
        backend.engine, [condition.episode.id for condition in status.conditions if condition.episode]
    )
    details = api.get_model(backend, api.ModelKey(asset, status.model_version)) if status.model_version else None
    sensors = details.model.sensors if details else ()
    blamed_sensors = [name for episode in open_episodes for name in _list_blamed_sensors(episode)]
    return "asset.html", {
        "status": status,
        "open_episodes": open_episodes,
        "details": details,
        "sensors": sensors,
        "charted_sensors": list(dict.fromkeys(blamed_sensors or sensors[:2]))[:MAX_INITIAL_CHARTS],
        "candidates": api.list_models(backend, ModelQuery(asset=asset, status="held")).items,
        "holds": api.list_holds(backend, AssetListQuery(asset=asset)).items,
        "episodes": api.list_episodes(backend, EpisodeQuery(asset=asset, limit=PREVIEW_LIMIT)).items,
        "findings": api.list_findings(backend, FindingQuery(asset=asset, limit=PREVIEW_LIMIT)).items,
        "actions": api.list_actions(backend, ActionQuery(asset=asset, limit=PREVIEW_LIMIT)).items,
    }


def build_episode_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    details = api.get_episode(backend, api.EpisodeKey(parameters.get("id", "")))
    episode = details.episode
    return "episode.html", {
        "details": details,
        "episode": episode,
        "actions": details.actions,
        "status": fleet.find_asset_status(
            backend.engine, backend.settings.alerting, get_current_timestamp(), episode.asset
        ),
        "charted_sensors": _list_blamed_sensors(episode)[:MAX_INITIAL_CHARTS],
    }


def build_finding_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    finding = api.get_finding(backend, _parse_query(parameters, api.FindingKey))
    return "finding.html", {
        "finding": finding,
        "episodes": event_log.load_episodes(backend.engine, finding.episode_ids),
        "charted_sensors": [sensor.name for sensor in finding.sensors[:MAX_INITIAL_CHARTS]],
    }


def create_list_view[Query: msgspec.Struct](
    template_name: str, query_type: type[Query], list_records: Callable[[Backend, Query], object]
) -> ViewFunction:
    """Return the view of one of the API's listings."""

    def build_list_page(backend: Backend, parameters: QueryParameters) -> PageContent:
        query = _parse_query(parameters, query_type)
        return template_name, {"query": query, "page": list_records(backend, query)}

    return build_list_page


def build_models_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    """Show every version of one asset, or else the fleet's three lists, each with a cursor of its own."""
    query = _parse_query(parameters, ModelQuery)
    holds_query = AssetListQuery(asset=query.asset, search=query.search, cursor=parameters.get("holds_cursor", ""))
    context: dict[str, Any] = {"query": query, "holds": api.list_holds(backend, holds_query), "candidates": None}
    if query.asset is None:
        held_query = msgspec.structs.replace(query, status="held", cursor=parameters.get("held_cursor", ""))
        context["candidates"] = api.list_models(backend, held_query)
        query = msgspec.structs.replace(query, status="in use")
    return "models.html", context | {"page": api.list_models(backend, query)}


def build_model_page(backend: Backend, parameters: QueryParameters) -> PageContent:
    key = _parse_query(parameters, api.ModelKey)
    return "model.html", {"details": model_overview.describe_model(backend.engine, key.asset, key.version)}


VIEWS = frozendict[str, ViewFunction](
    {
        "/": build_fleet_page,
        "/asset": build_asset_page,
        "/episodes": create_list_view("episodes.html", EpisodeQuery, api.list_episodes),
        "/episode": build_episode_page,
        "/findings": create_list_view("findings.html", FindingQuery, api.list_findings),
        "/finding": build_finding_page,
        "/audits": create_list_view("audits.html", AuditQuery, api.list_audits),
        "/actions": create_list_view("actions.html", ActionQuery, api.list_actions),
        "/models": build_models_page,
        "/model": build_model_page,
    }
)


def _parse_query[T: msgspec.Struct](parameters: QueryParameters, query_type: type[T]) -> T:
    return parse_parameters(parameters.items(), query_type, ignore_unknown=True)


def _list_blamed_sensors(episode: event_log.EpisodeRecord) -> list[str]:
    """Return the sensors that lead now and at the peak, and then the others."""
    names = (episode.present_sensor if not episode.ended else None, episode.peak_sensor, *episode.blamed_sensors)
    return list(dict.fromkeys(filter(None, names)))
