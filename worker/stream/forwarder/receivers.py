"""Delivery of alerts over HTTP, to Alertmanager's v2 API or to a webhook."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

import aiohttp
import msgspec
import structlog

from worker.monitoring.messages import Alert
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.forwarder.notifications import RESOLVE_TIMEOUT, Notification

log = structlog.get_logger()

HTTP_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=3)
MAX_WEBHOOK_REQUESTS = 50  # concurrent
MAX_EPISODES_PER_ALERTMANAGER_REQUEST = 500
RESEND_INTERVAL_SECONDS = 30.0  # Alertmanager loses its alerts when it restarts
# Alertmanager ignores an end that is in its future, so an end is backdated. The resends cover a larger skew.
MAX_CLOCK_SKEW = timedelta(seconds=5)
ALERTMANAGER_API_PATH = "/api/v2/alerts"


def get_batch_size(settings: Settings) -> int:
    """Return the maximum number of notifications for one call of `deliver_notifications`."""
    return MAX_WEBHOOK_REQUESTS if settings.forward.webhook else MAX_EPISODES_PER_ALERTMANAGER_REQUEST


def deliver_notifications(settings: Settings, notifications: Sequence[Notification]) -> list[str | None]:
    """Send `notifications`, and return for each an error message, or None if it was accepted.

    One Alertmanager's acceptance is enough, since the resends reach the others. The messages never include a URL,
    which may contain a secret.
    """
    config = settings.forward
    if config.webhook:
        requests = [(config.webhook, notification.last_notified) for notification in notifications]
        return asyncio.run(_post_concurrently(requests, config.token))
    now = datetime.now(UTC)
    body = [alert for notification in notifications for alert in _build_revisions(settings.name, notification, now)]
    urls = [url.rstrip("/").removesuffix(ALERTMANAGER_API_PATH) for url in config.alertmanager_urls]
    errors = asyncio.run(_post_concurrently([(url + ALERTMANAGER_API_PATH, body) for url in urls], config.token))
    if all(errors):
        return [errors[0]] * len(notifications)
    for index, error in enumerate(errors):
        if error:
            metrics.FORWARDED.labels("failed").inc(len(notifications))
            log.warning("one Alertmanager did not accept the alerts", url_index=index, problem=error)
    return [None] * len(notifications)


def _build_revisions(deployment_name: str, notification: Notification, now: datetime) -> Iterator[dict[str, object]]:
    """Yield the firing revision before the resolved ones, so that their group is never without a firing alert."""
    if notification.last_notified and notification.is_firing:
        alert = notification.last_notified
        yield _build_alertmanager_alert(deployment_name, alert, notification.revision, now, now + RESOLVE_TIMEOUT)
    for resolution in notification.resolutions:
        end_time = resolution.time - MAX_CLOCK_SKEW
        yield _build_alertmanager_alert(deployment_name, resolution.alert, resolution.revision, now, end_time)


def _build_alertmanager_alert(
    deployment_name: str, alert: Alert, revision: int, now: datetime, end_time: datetime
) -> dict[str, object]:
    labels = {
        "alertname": f"Plantwatch{alert.kind.title()}",
        "deployment": deployment_name,
        "asset": alert.asset,
        "kind": alert.kind,
        "episode": alert.id,
    }
    # Alertmanager identifies an alert by its labels, and notifies only of a new one. Revision 0 was sent by release
    # 0.1.0, without these labels.
    if revision:
        labels["revision"] = str(revision)
        if alert.tier:
            labels["tier"] = alert.tier
    return {
        "labels": labels,
        "annotations": {
            "summary": alert.summary,
            "tier": alert.tier or "",
            "score": "" if alert.score is None else f"{alert.score:.3g}",
            "sensors": ", ".join(sensor.name for sensor in alert.sensors),
        },
        # Alertmanager rejects a start after the end, and event time can be ahead of the wall clock.
        "startsAt": min(alert.started, now, end_time),
        "endsAt": end_time,
    }


async def _post_concurrently(requests: Sequence[tuple[str, object]], token: str) -> list[str | None]:
    """Post each (URL, body) of `requests`."""
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    async with aiohttp.ClientSession(headers=headers, timeout=HTTP_TIMEOUT) as session:
        return await asyncio.gather(*(_post_json(session, url, body) for url, body in requests))


async def _post_json(session: aiohttp.ClientSession, url: str, body: object) -> str | None:
    """Return an error message, or None for a 2xx response."""
    try:
        # Following a redirect would turn the POST into a GET, which drops the alert and returns a success status.
        async with session.post(url, data=msgspec.json.encode(body), allow_redirects=False) as response:
            return None if 200 <= response.status < 300 else f"HTTP status {response.status}"
    except aiohttp.ClientConnectorError as error:
        return f"cannot connect: {error.os_error}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return type(error).__name__
