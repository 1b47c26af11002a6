"""Request-scoped access to the appliance, the operator's language and the referring page."""

from flask import current_app, redirect, request, url_for
from flask.typing import ResponseReturnValue

from eyepost.daemon.appliance import Appliance
from eyepost.i18n.translation import LANGUAGES, get_translator

format_id_parameter = "<int(max=9223372036854775807):{}>".format  # a route parameter that fits SQLite's INTEGER


def get_appliance() -> Appliance:
    return current_app.extensions["eyepost"]


def get_language() -> str:
    """Return the language in the browser's cookie, or else `site.language`."""
    language = request.cookies.get("language", "")
    return language if language in LANGUAGES else get_appliance().config.site.language


def _(message_id: str) -> str:
    return get_translator(get_language())(message_id)


def redirect_back() -> ResponseReturnValue:
    """Redirect to the page that the form was on."""
    is_same_origin = request.referrer and request.referrer.startswith(request.host_url)
    return redirect(request.referrer if is_same_origin else url_for("pages.show_now"), 303)
