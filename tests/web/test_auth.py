from base64 import b64encode

import pytest

from tests.support.records import make_alert, write_records
from worker.errors import InvalidInputError
from worker.settings import load_settings
from worker.web.auth import PUBLIC_PATHS
from worker.web.views import VIEWS

OTHER_PATHS = ("/elsewhere", "/charts", "/static/console.js", "/api/v1/assets", "/api/v1/openapi.json")
TOKEN = "a-long-enough-token"
ACKNOWLEDGE_FORM = {"request": "action=acknowledged&episode=e1", "by": "operator"}
NAMED_TOKENS = {
    "day-shift": {"token": "the-day-shift-token", "role": "operator"},
    "dashboard": {"token": "the-dashboard-token"},
}


@pytest.fixture
def engine(sqlite_engine):
    write_records(sqlite_engine, alerts=[make_alert()])
    return sqlite_engine


def build_basic_auth(user, token):
    return {"Authorization": "Basic " + b64encode(f"{user}:{token}".encode()).decode()}


@pytest.mark.parametrize(
    ("web_settings", "expected_status"),
    [({"host": "0.0.0.0"}, 403), ({"token": TOKEN}, 401), ({"tokens": NAMED_TOKENS}, 401)],
)
def test_only_public_paths_are_served_without_the_token(start_console, engine, web_settings, expected_status):
    server = start_console(engine, **web_settings)
    assert {server.request(path).status for path in PUBLIC_PATHS} == {200}
    assert {server.request(path).status for path in [*VIEWS, *OTHER_PATHS]} == {expected_status}
    assert server.request("/api/v1/actions", body={"action": "acknowledged", "episode": "e1"}).status == expected_status
    assert server.request("/episode", ACKNOWLEDGE_FORM, id="e1").status == expected_status
    assert server.sent_commands == []


@pytest.mark.parametrize(
    "headers",
    [
        build_basic_auth("operator", "wrong"),
        build_basic_auth(TOKEN, ""),
        {"Authorization": "Basic é"},
        {"Authorization": "Bearer é"},
    ],
)
def test_wrong_token_is_rejected(start_console, engine, headers):
    assert start_console(engine, token=TOKEN).request("/", headers=headers).status == 401


def test_actions_carry_the_authenticated_user_name(start_console, engine):
    server = start_console(engine, host="0.0.0.0", token=TOKEN)
    assert server.request("/", headers={"Authorization": f"Bearer {TOKEN}"}).status == 200
    assert server.request("/episode", ACKNOWLEDGE_FORM, build_basic_auth("night shift", TOKEN), id="e1").status == 303
    assert [command.by for command in server.sent_commands] == ["night shift"]


def test_named_token_sets_the_author_and_no_other_credential_can_use_its_name(start_console, engine):
    server = start_console(engine, token=TOKEN, tokens=NAMED_TOKENS)
    body = {"action": "acknowledged", "episode": "e1", "by": "Day-Shift "}
    named_headers = build_basic_auth("somebody else", "the-day-shift-token")
    assert server.request("/episode", ACKNOWLEDGE_FORM, named_headers, id="e1").status == 303
    assert server.request("/api/v1/actions", None, {"Authorization": "Bearer the-day-shift-token"}, body).status == 202
    assert server.request("/api/v1/actions", None, {"Authorization": f"Bearer {TOKEN}"}, body).status == 403
    assert server.request("/episode", ACKNOWLEDGE_FORM, build_basic_auth("day-shift", TOKEN), id="e1").status == 403
    assert [command.by for command in server.sent_commands] == ["day-shift"] * 2


def test_viewer_reads_but_cannot_act_and_is_shown_no_button(start_console, engine):
    server = start_console(engine, tokens=NAMED_TOKENS)
    headers = {"Authorization": "Bearer the-dashboard-token"}
    page = server.request("/episode", headers=headers, id="e1")
    assert (page.status, "Acknowledge" in page.text) == (200, False)
    assert server.request("/api/v1/episodes", headers=headers).status == 200
    assert server.request("/episode", ACKNOWLEDGE_FORM, headers, id="e1").status == 403
    for path in ("/api/v1/actions", "/api/v1/model-changes"):
        assert "needs the role operator" in server.request(path, None, headers, body={}).json["error"]
    assert server.sent_commands == []


def test_empty_password_is_rejected_if_only_named_tokens_are_set(start_console, engine):
    server = start_console(engine, tokens=NAMED_TOKENS)
    assert server.request("/", headers=build_basic_auth("day-shift", "")).status == 401


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"token": "secret"}, "at least 16"),
        ({"token": TOKEN}, "tokens.night must differ from token"),
        ({"token": "secret" * 3, "role": "admin"}, "web.tokens.night.role"),
    ],
)
def test_invalid_named_token_is_refused_without_being_printed(entry, expected):
    with pytest.raises(InvalidInputError, match=expected) as error:
        load_settings(web={"token": TOKEN, "tokens": {"night": entry}})
    assert entry["token"] not in str(error.value)


def test_non_loopback_host_header_is_rejected_without_a_token(start_console, engine):
    server = start_console(engine)
    hosts = ("localhost:1", "[::1]:1", "plant.example", "127.0.0.1.example")
    assert [server.request("/", headers={"Host": host}).status for host in hosts] == [200, 200, 403, 403]


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_cross_site_write_is_rejected_even_when_authenticated(start_console, engine, headers):
    server = start_console(engine, token=TOKEN)
    authorization = build_basic_auth("operator", TOKEN)
    assert server.request("/episode", ACKNOWLEDGE_FORM, authorization | headers, id="e1").status == 403
    assert server.sent_commands == []
    same_origin = {"Origin": f"http://127.0.0.1:{server.port}"}
    assert server.request("/episode", ACKNOWLEDGE_FORM, authorization | same_origin, id="e1").status == 303


def test_content_security_policy_forbids_framing_and_external_resources(start_console, engine):
    policy = start_console(engine).request("/").headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in policy
    assert "default-src 'none'" in policy


def test_readiness_fails_on_an_agent_error_and_liveness_on_a_heartbeat_timeout(start_console, engine):
    server = start_console(engine)

    def get_probe_statuses():
        return [server.request(path).status for path in ("/healthz", "/readyz")]

    server.health.record_heartbeat("scorer", timeout_seconds=10)
    assert get_probe_statuses() == [200, 200]
    server.health.record_heartbeat("scorer", "the broker is unavailable", timeout_seconds=10)
    assert get_probe_statuses() == [200, 503]
    assert "the broker is unavailable" in server.request("/").text
    server.health.record_heartbeat("scorer", timeout_seconds=10)
    server.now = 11
    assert get_probe_statuses() == [503, 503]
