"""The programs that the deployment files drive, on loopback."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from tests.support import ROOT, free_port, get, tool
from tests.support.servers import Server


@contextmanager
def demo(*arguments):
    command = [sys.executable, "-m", "trainstat", "demo", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def target(page):
    """The port of a scrape target that answers with `page()`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            with suppress(ConnectionError):  # Prometheus was stopped, or its scrape timed out
                self.wfile.write(page())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def alertmanager(folder):
    """The shipped Alertmanager configuration, with a webhook.

    `.notifications` has the firing alerts of each message, and `.received` all of them in one list.
    """
    program, received, notifications = tool("prometheus-alertmanager", "alertmanager"), [], []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            notifications.append(json.loads(body)["alerts"])
            received.extend(notifications[-1])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        config = yaml.safe_load((ROOT / "deploy/prometheus/alertmanager.yml").read_text())
        url = f"http://127.0.0.1:{webhook.server_port}/"
        config["receivers"][0]["webhook_configs"] = [{"url": url, "send_resolved": False}]
        (folder / "alertmanager.yml").write_text(json.dumps(config))
        port = free_port()
        command = [
            program,
            f"--config.file={folder / 'alertmanager.yml'}",
            f"--storage.path={folder / 'alertmanager'}",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
        ]
        home = Path(program).parents[2]  # where a fetched copy looks for its templates
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        try:
            with Server(command, port, folder / "alertmanager.log", cwd=home) as server:
                server.received, server.notifications = received, notifications
                server.inhibited = lambda: _inhibited(server)
                yield server
        finally:
            webhook.shutdown()


def _inhibited(manager):
    alerts = json.loads(get(f"{manager.url}/api/v2/alerts"))
    return {alert["labels"]["alertname"] for alert in alerts if alert["status"]["inhibitedBy"]}
