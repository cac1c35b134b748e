"""The HTTP routes of the console, the API, the health probes and the metrics."""

import secrets
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, unquote

import prometheus_client
from aiohttp import web

from worker.monitoring.messages import Action, AlertKind, Command, Label, Tier
from worker.monitoring.overrides import is_pattern
from worker.reports import chart_data
from worker.reports.rendering import create_environment
from worker.services.database import Engine
from worker.settings import Settings
from worker.stream.health import HealthMonitor
from worker.web import api, filters, views
from worker.web.action_form import parse_action_form
from worker.web.auth import PRINCIPAL_KEY, create_auth_middleware
from worker.web.backend import SERVICE_ERRORS, Backend, get_error_status
from worker.web.chart_set import ChartQuery, build_chart_set
from worker.web.openapi import ErrorResponse
from worker.web.parameters import parse_parameters

USER_COOKIE = "plantwatch-name"
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
FORM_PATHS = ("/asset", "/episode", "/model")
# In loading order.
STATIC_FILES = frozendict(
    {name: chart_data.STATIC_DIRECTORY / name for name in (*chart_data.CHART_STYLE_SHEETS, *chart_data.CHART_SCRIPTS)}
    | {name: Path(__file__).with_name("static") / name for name in ("console.css", "console.js", "explorer.js")}
)

_templates = create_environment("worker.web")
_templates.filters.update(time=filters.render_time, text_times=filters.render_text_times)
_templates.tests["pattern"] = is_pattern
_templates.globals.update(
    url=filters.build_url,
    static_files=tuple(STATIC_FILES),
    alert_kinds=get_args(AlertKind),
    tiers=get_args(Tier),
    action_names=get_args(Action),
    label_filters=(*get_args(Label), "none"),
)


def install_console(app: web.Application, settings: Settings, engine: Engine, health: HealthMonitor) -> None:
    """Add the routes and the authentication middleware to `app`, which must not have started."""
    backend = Backend(settings, engine)
    handlers = ConsoleHandlers(backend, health)
    app.middlewares.extend([api.convert_api_errors, create_auth_middleware(settings.web)])
    app.on_cleanup.append(backend.close)
    app.add_routes(
        [
            *(web.get(path, partial(handlers.handle_page, view)) for path, view in views.VIEWS.items()),
            *(web.post(path, handlers.handle_form) for path in FORM_PATHS),
            *(web.get(f"/static/{name}", partial(_handle_file, path)) for name, path in STATIC_FILES.items()),
            *api.create_api_routes(backend),
            web.get("/charts", handlers.handle_charts),
            web.get("/healthz", partial(_handle_probe, health.get_liveness_failures)),
            web.get("/readyz", partial(_handle_probe, health.get_readiness_failures)),
            web.get("/metrics", _handle_metrics),
        ]
    )


class ConsoleHandlers:
    def __init__(self, backend: Backend, health: HealthMonitor) -> None:
        self._backend = backend
        self._health = health

    async def handle_page(self, view: views.ViewFunction, request: web.Request) -> web.Response:
        try:
            return await self._backend.run_read(lambda: self._render_page(request, *view(self._backend, request.query)))
        except SERVICE_ERRORS as error:
            return self._render_error(request, error)

    async def handle_form(self, request: web.Request) -> web.Response:
        """Apply the form's request, and redirect to the page that posted it."""
        form = {name: value for name, value in (await request.post()).items() if isinstance(value, str)}
        try:
            result = await self._backend.submit_request(request, parse_action_form(form), form.get("key", ""))
        except SERVICE_ERRORS as error:
            return self._render_error(request, error)
        url = request.rel_url.without_query_params("sent")
        if isinstance(result, Command):
            url = url.extend_query(sent=result.id)
        response = web.Response(status=303, headers={"Location": f"?{url.raw_query_string}"})
        if author := form.get("by"):
            response.set_cookie(USER_COOKIE, quote(author.strip()), httponly=True, samesite="Strict")
        return response

    async def handle_charts(self, request: web.Request) -> web.Response:
        try:
            query = parse_parameters(request.query.items(), ChartQuery)
            chart_set = await self._backend.run_read(partial(build_chart_set, self._backend, query), is_series=True)
        except SERVICE_ERRORS as error:
            return api.create_json_response(ErrorResponse(str(error)), get_error_status(error))
        return api.create_json_response(chart_set)

    def _render_error(self, request: web.Request, error: Exception) -> web.Response:
        response = self._render_page(request, "error.html", {"message": str(error)})
        response.set_status(get_error_status(error))
        return response

    def _render_page(self, request: web.Request, template_name: str, context: Mapping[str, Any]) -> web.Response:
        html = _templates.get_template(f"console/{template_name}").render(
            path=request.path,
            parameters=dict(request.query),
            is_read=request.method != "POST",
            now=datetime.now(UTC),
            deployment=self._backend.settings.name,
            readiness_failures=self._health.get_readiness_failures(),
            principal=request[PRINCIPAL_KEY],
            remembered_user=unquote(request.cookies.get(USER_COOKIE, "")),
            form_key=secrets.token_urlsafe(),
            **context,
        )
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, **api.RESPONSE_HEADERS}
        return web.Response(text=html, content_type="text/html", headers=headers)


async def _handle_file(path: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(path, headers={"Cache-Control": "no-cache"})  # revalidated, so that an upgrade shows


async def _handle_probe(get_failures: Callable[[], list[str]], _: web.Request) -> web.Response:
    failures = get_failures()
    return web.Response(status=503 if failures else 200, text="\n".join(failures or ["ok"]) + "\n")


async def _handle_metrics(_: web.Request) -> web.Response:
    return web.Response(
        body=prometheus_client.generate_latest(), headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
    )
