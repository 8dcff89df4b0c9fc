"""The errors for answers that refuse a request: the server's own, and those of a proxy or another program."""

import json
import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

import httpx

from batchwire.errors import (
    AuthError,
    BatchwireError,
    LimitError,
    ProtocolError,
    SettingsError,
    UnavailableError,
    from_code,
)

# How every release of the server refuses a key that it does not know.
_UNKNOWN_KEY = re.compile(r"(?:^|; )([\w.]{1,200}): (?:Extra inputs are not permitted|Unexpected keyword argument)")
_OWN_CODE = re.compile(r"[a-z_]+")  # Gateways use the same two keys, with a number or a name in capitals.
_BUSY = {408, 429, 502, 503, 504}
# What else a proxy says while the server behind it is away: no such route, its own failure, or a page of apology.
_AWAY = {*range(200, 300), 302, 303, 307, 404, 421, 425, *range(500, 600)}


class Deferred(UnavailableError):
    """An outage whose answer said how many seconds to stay away."""

    seconds = 0.0


class Silence(UnavailableError):
    """An outage that showed only as nothing coming for `timeout`."""


def own_refusal(url: str, body: bytes) -> BatchwireError | None:
    """The error in a body that a batchwire server wrote, and `None` for any other."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        problem = json.loads(body)
        code, message = problem["code"], str(problem["message"])
        if code == "settings" and (keys := _UNKNOWN_KEY.findall(message)):
            return SettingsError(f"The server at {url} is too old for {', '.join(keys)}. Upgrade it.")
        if _OWN_CODE.fullmatch(code):
            return from_code(code, message)
    return None


def foreign_refusal(url: str, response: httpx.Response, is_right_url: bool) -> BatchwireError:
    """The error for an answer that is not the server's. Where the URL has proved right, most mean that it is away."""
    status = response.status_code
    answered = f"{url} answered {status} {response.reason_phrase}".rstrip()
    message = f"{answered}, and not as a batchwire server does."
    if response.is_redirect and (location := response.headers.get("location")):
        message = (
            f"{answered}, with Location: {location[:500]!r}. The loader follows no redirect, since its token would go "
            "along. If the server is there, pass that address as url, without the route from /v1 on."
        )
    if status in _BUSY or (is_right_url and status in _AWAY):
        return UnavailableError(message)
    if status == 413:
        return LimitError(
            f"A proxy in front of {url} refused the request as too large. A sampler's weights or indices "
            "travel in it: raise the proxy's limit (client_max_body_size in nginx)."
        )
    return AuthError(message) if status in (401, 403) else ProtocolError(message)


def with_retry_after(error: BatchwireError, headers: httpx.Headers) -> BatchwireError:
    """An outage becomes `Deferred` where the headers name a time to come back."""
    if isinstance(error, UnavailableError) and (seconds := _retry_after(headers)) > 0:
        error = Deferred(str(error))
        error.seconds = seconds
    return error


def _retry_after(headers: httpx.Headers) -> float:
    value = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    due, now = _moment(value), _moment(headers.get("date", ""))  # By the sender's clock, which may not be ours.
    return 0.0 if due is None else due - (time.time() if now is None else now)


def _moment(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return mktime_tz(parts)
    return None
