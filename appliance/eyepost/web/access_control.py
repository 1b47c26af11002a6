"""Authentication, CSRF protection, the Host check, request limits and security headers."""

import ipaddress
import socket
from datetime import timedelta
from secrets import token_hex
from typing import NamedTuple
from urllib.parse import urlsplit

from flask import Flask, abort, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError, CSRFProtect, generate_csrf
from werkzeug import Response
from werkzeug.security import check_password_hash

from eyepost import limits
from eyepost.config import is_loopback
from eyepost.daemon.appliance import Appliance
from eyepost.i18n.messages import N_
from eyepost.store import secrets
from eyepost.web.rate_limiter import RateLimiter

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'; object-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LOGIN_LIFETIME = timedelta(hours=14)
_PUBLIC_ENDPOINTS = ("log_in", "static", "pages.set_language")


class _Login(NamedTuple):
    expires_at: float  # boot-clock seconds
    passphrase_hash: str | None  # changing the passphrase ends the login


def get_csrf_token() -> str:
    """Return one token per session. `generate_csrf` signs the time, so live updates would redraw every form."""
    return session.setdefault("signed_token", generate_csrf())


class AccessControl:
    """Registers its request hooks and the login endpoints on `app`."""

    def __init__(self, app: Flask, appliance: Appliance) -> None:
        self._data_directory, web_config = appliance.data_directory, appliance.config.web
        self._get_boot_time_seconds = appliance.clock.get_boot_time_seconds
        self._is_on_network = not is_loopback(web_config.host)
        hostnames = (socket.gethostname(), f"{socket.gethostname()}.local") if self._is_on_network else ()
        self._allowed_hosts = {name.lower() for name in ("localhost", *hostnames, *web_config.names)}
        self._request_limiter = RateLimiter(5 * limits.MAX_REQUESTS_PER_SECOND, limits.MAX_REQUESTS_PER_SECOND)
        self._login_limiter, self._global_login_limiter = RateLimiter(5, 1 / 60), RateLimiter(30, 1 / 10)
        self._logins: dict[str, _Login] = {}  # server-side, so that setting a clock cannot extend one
        app.secret_key = secrets.read_secret(self._data_directory, "session-key") or secrets.write_secret(
            self._data_directory, "session-key", token_hex(32)
        )
        app.config.update(
            SESSION_COOKIE_NAME="eyepost",
            SESSION_COOKIE_SAMESITE="Strict",
            SESSION_COOKIE_SECURE=self._is_on_network,
            WTF_CSRF_FIELD_NAME="token",
            WTF_CSRF_TIME_LIMIT=None,  # a page stays open all day, and the clock may be set meanwhile
            WTF_CSRF_SSL_STRICT=False,  # `_check_request` compares Origin, with or without TLS
        )
        app.before_request(self._check_request)
        CSRFProtect(app)  # after `_check_request`, which authenticates and limits the body before it is parsed
        app.after_request(self._add_security_headers)
        app.add_url_rule("/login", "log_in", self._log_in, methods=["GET", "POST"])
        app.add_url_rule("/logout", "log_out", self._log_out, methods=["POST"])
        app.jinja_env.globals["get_csrf_token"] = get_csrf_token

    def _check_request(self) -> ResponseReturnValue | None:
        if self._is_on_network and not self._request_limiter.acquire_token(request.remote_addr or ""):
            abort(429, N_("Too many requests. Wait a moment."))
        if not self._is_allowed_host():
            abort(400, N_("This device does not answer to that name."))
        if request.endpoint not in _PUBLIC_ENDPOINTS and not self._is_authenticated():
            if request.path.startswith("/api/") or "since" in request.args:
                return {"error": "The passphrase is needed."}, 401
            return redirect(url_for("log_in"))
        is_upload = request.endpoint == "actions.upload_photos"
        request.max_content_length = limits.MAX_REQUEST_BYTES if is_upload else limits.MAX_FORM_BYTES
        request.max_form_parts = limits.MAX_ZIP_MEMBERS
        if request.method not in ("GET", "HEAD") and request.origin not in (None, request.host_url.rstrip("/")):
            raise CSRFError("the Origin header does not match the Host header")
        return None

    def _is_allowed_host(self) -> bool:
        """Prevent DNS rebinding: the Host header must be in `_allowed_hosts` or be an IP literal.

        On a loopback bind, only loopback IP literals are accepted.
        """
        try:
            host = urlsplit(f"//{request.host}").hostname or ""
            return host in self._allowed_hosts or ipaddress.ip_address(host).is_loopback or self._is_on_network
        except ValueError:
            return False

    def _is_authenticated(self) -> bool:
        if (passphrase_hash := self._read_passphrase_hash()) is None:
            return not self._is_on_network
        login = self._logins.get(session.get("login", ""))
        if login and self._get_boot_time_seconds() < login.expires_at and login.passphrase_hash == passphrase_hash:
            return True
        return bool(
            request.authorization
            and request.path.startswith("/api/")
            and self._verify_passphrase(request.authorization.password or "")
        )

    def _verify_passphrase(self, passphrase: str) -> bool:
        address = request.remote_addr or ""
        buckets = [(self._login_limiter, address)]
        if not is_loopback(address):  # failed attempts from the network must not lock out the device's own screen
            buckets.append((self._global_login_limiter, ""))
        if not all(limiter.acquire_token(key) for limiter, key in buckets):
            abort(429, N_("Too many wrong passphrases. Wait a minute."))
        if is_correct := check_password_hash(self._read_passphrase_hash() or "", passphrase):
            for limiter, key in buckets:
                limiter.refund_token(key)
        return is_correct

    def _read_passphrase_hash(self) -> str | None:
        return secrets.read_secret(self._data_directory, "page-passphrase-hash")

    def _log_in(self) -> ResponseReturnValue:
        is_attempt = request.method == "POST"
        if is_attempt and self._verify_passphrase(request.form.get("passphrase", "")):
            now = self._get_boot_time_seconds()
            session["login"] = token_hex(16)
            self._logins = {login_id: login for login_id, login in self._logins.items() if now < login.expires_at}
            self._logins[session["login"]] = _Login(now + _LOGIN_LIFETIME.total_seconds(), self._read_passphrase_hash())
            return redirect(url_for("pages.show_now"))
        return render_template("login.html", has_failed=is_attempt), 401 if is_attempt else 200

    def _log_out(self) -> ResponseReturnValue:
        self._logins.pop(session.pop("login", ""), None)
        return redirect(url_for("log_in"))

    def _add_security_headers(self, response: Response) -> Response:
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response
