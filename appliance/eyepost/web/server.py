"""The HTTP server: plain HTTP on loopback; TLS and a passphrase on any other address."""

import threading

from eyepost.config import is_loopback
from eyepost.daemon.appliance import Appliance
from eyepost.errors import EyepostError
from eyepost.store import secrets
from eyepost.web.app import make_app
from eyepost.web.http_server import DeferredTlsAdapter, HttpServer


class WebServer:
    def __init__(self, appliance: Appliance) -> None:
        web_config, is_on_network = appliance.config.web, not is_loopback(appliance.config.web.host)
        if is_on_network and not secrets.read_secret(appliance.data_directory, "page-passphrase-hash"):
            raise EyepostError(
                "Serving on a network needs a passphrase. "
                f"Run: eyepost passphrase page --data {appliance.data_directory}"
            )
        host = "127.0.0.1" if web_config.host == "localhost" else web_config.host
        self._server = HttpServer((host, web_config.port), make_app(appliance))
        try:
            if is_on_network:
                from eyepost.web.certificate import get_or_create_certificate

                pem_path = web_config.certificate or str(
                    get_or_create_certificate(appliance.data_directory, web_config)
                )
                self._server.ssl_adapter = DeferredTlsAdapter(pem_path, pem_path)
            self._server.prepare()
        except OSError as error:
            raise EyepostError(f"The page cannot be served on {host} port {web_config.port}: {error}") from error
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if is_on_network else 'http'}://{url_host}:{self._server.bind_addr[1]}/"

    def run(self, _stop: threading.Event) -> None:
        self._server.serve()

    def close(self) -> None:
        self._server.stop()
