"""Alert receivers on the loopback interface: a real Alertmanager and a recording webhook."""

import json
import shutil
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from deploy.services import ServerProcess

ALERTMANAGER_PATH = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")


class AlertmanagerServer(ServerProcess):
    ready_message = "Listening on"

    def __init__(self, config=None):
        super().__init__()
        self.config = config or {"route": {"receiver": "discard"}, "receivers": [{"name": "discard"}]}

    def prepare_directory(self):
        self.url = f"http://127.0.0.1:{self.port}"
        (self.directory / "config.yml").write_text(json.dumps(self.config))
        return [
            ALERTMANAGER_PATH,
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--config.file=config.yml",
            "--storage.path=data",
            "--cluster.listen-address=",
        ]

    def get_firing_alerts(self):
        """Return the firing alerts by episode id."""
        with urllib.request.urlopen(f"{self.url}/api/v2/alerts", timeout=30) as response:
            alerts = json.load(response)
        alerts_by_episode = {alert["labels"]["episode"]: alert for alert in alerts}
        assert len(alerts_by_episode) == len(alerts), "an episode has several firing alerts"
        return alerts_by_episode


class WebhookServer:
    """A context manager that records posted alerts. Replace `get_status(alert)` to choose the response's status."""

    def __init__(self):
        self.accepted_alerts = []
        self.rejected_alerts = []
        self.headers = None  # of the last request
        self.get_status = lambda alert: 200
        webhook = self

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = webhook.get_status(alert)
                webhook.headers = self.headers
                (webhook.accepted_alerts if status == 200 else webhook.rejected_alerts).append(alert)
                self.send_response(status)
                self.send_header("Location", "/redirected")
                self.end_headers()

            def do_GET(self):
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/hook"

    @property
    def events(self):
        """The (id, event) of each accepted alert."""
        return [(alert["id"], alert["event"]) for alert in self.accepted_alerts]

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()
