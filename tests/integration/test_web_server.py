"""The HTTP server's handling of connections, with and without TLS."""

import re
import socket
import ssl
import struct
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import requests
from werkzeug.security import generate_password_hash

from eyepost.store import secrets
from eyepost.web import access_control, http_server, server

PASSPHRASE = "four plain words here"
TIMEOUT_SECONDS = 8  # under the server's 10 s socket timeout, which would free a blocked thread


@pytest.fixture(params=["http", "https"])
def web_client(request, station, monkeypatch):
    """The URL of a server and a logged-in session. Network mode is bound to loopback, so no network reaches it."""
    secrets.write_secret(station.data_directory, "page-passphrase-hash", generate_password_hash(PASSPHRASE))
    for module in (server, access_control):
        monkeypatch.setattr(module, "is_loopback", lambda host: request.param == "http")
    monkeypatch.setattr(server, "HttpServer", lambda address, app: http_server.HttpServer(("127.0.0.1", 0), app))
    web_server = server.WebServer(station.appliance)
    threading.Thread(target=web_server.run, args=[None], daemon=True).start()
    with requests.Session() as session:
        session.trust_env, session.verify = False, str(station.data_directory / "secrets" / "tls.pem")
        try:
            token = re.search(r'name="token" value="([^"]+)"', session.get(web_server.url).text)[1]
            session.post(web_server.url + "login", {"token": token, "passphrase": PASSPHRASE})
            yield web_server.url, session
        finally:
            web_server.close()


def open_socket(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), TIMEOUT_SECONDS)


def assert_page_responds(url, session):
    session.close()  # the request must need a new connection
    assert "Ready for the next patient" in session.get(url, timeout=TIMEOUT_SECONDS).text


@pytest.mark.parametrize("web_client", ["https"], indirect=True)
def test_web_server_on_network_requires_tls_and_passphrase(web_client, station):
    url, session = web_client
    assert url.startswith("https://127.0.0.1")
    assert [cookie.secure for cookie in session.cookies] == [True]
    assert_page_responds(url, session)
    assert session.get(url.replace("https", "http")).status_code == 400
    session.cookies.clear()
    assert session.get(url + "api/status").status_code == 401
    assert session.get(url + "api/status", auth=("", PASSPHRASE)).json()["photos"] == 0
    (station.data_directory / "secrets" / "page-passphrase-hash").unlink()  # loopback mode would now admit everybody
    assert session.get(url + "api/status").status_code == 401


def test_web_server_silent_connections_over_limit_evict_oldest_and_serve_page(web_client, monkeypatch):
    url, session = web_client
    monkeypatch.setattr(http_server, "MAX_ACTIVE_CONNECTIONS", 55)
    with ExitStack() as stack:
        clients = [stack.enter_context(open_socket(url)) for _ in range(60)]
        assert_page_responds(url, session)
        assert clients[0].recv(4096)[:12] in (b"", b"HTTP/1.1 400")


def test_web_server_60_stalled_uploads_serve_page(web_client):
    url, session = web_client
    request_head = (
        f"POST /upload HTTP/1.1\r\nHost: 127.0.0.1\r\nCookie: eyepost={session.cookies['eyepost']}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 5000000\r\n\r\n--b\r\n"
    )
    context = ssl.create_default_context(cafile=session.verify) if url.startswith("https") else None
    with ExitStack() as stack:
        for _ in range(60):
            client = stack.enter_context(open_socket(url))
            if context:
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                client = stack.enter_context(context.wrap_socket(client, server_hostname="127.0.0.1"))
            client.sendall(request_head.encode())
        assert_page_responds(url, session)
        assert sum(thread.name == "http" for thread in threading.enumerate()) >= 60  # all are still stalled


def test_web_server_client_reset_before_response_logs_no_traceback(running_appliance):
    for _ in range(20):
        with open_socket(running_appliance.url) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # close sends RST
            client.sendall(b"GET /device HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    assert running_appliance.get().status_code == 200
    running_appliance.stop()  # interpreter shutdown finalises every remaining connection
    assert "Traceback" not in running_appliance.read_log()
