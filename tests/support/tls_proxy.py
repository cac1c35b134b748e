"""A real nginx that serves a console over TLS under a path, with the configuration in docs/console.md."""

import re
import shutil
from pathlib import Path

from deploy.services import ServerProcess

NGINX_PATH = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
CONSOLE_PAGE = Path(__file__).parents[2] / "docs/console.md"
CERTIFICATE_COMMAND = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -keyout tls.key -out tls.crt"
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr info; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
        {location}
    }}
}}
"""


class TlsProxy(ServerProcess):
    ready_message = "getrlimit"  # the last line that nginx logs at start-up, after it has bound its port

    def __init__(self, console_url):
        super().__init__()
        self.console_url = console_url
        self.url = f"https://127.0.0.1:{self.port}/plantwatch/"

    def prepare_directory(self):
        self.run_command(*CERTIFICATE_COMMAND.split())
        location = re.search("```nginx\n(.*?)```", CONSOLE_PAGE.read_text(), re.DOTALL)[1]
        location = location.replace("http://127.0.0.1:6066", self.console_url)
        (self.directory / "nginx.conf").write_text(CONFIGURATION.format(port=self.port, location=location))
        return [NGINX_PATH, "-p", str(self.directory), "-c", "nginx.conf", "-e", "stderr"]
