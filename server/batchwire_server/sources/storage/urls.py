"""URLs as sources, and their text without the credentials that they may hold. Any process may import this."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"
_URL = re.compile(rf"(?:{_SCHEME}::)*{_SCHEME}://")
# The second form is a password with a slash in it, as AWS keys have. What follows a colon is otherwise a port.
# Object stores have no ports, so there it is a password whatever it begins with.
_PORTLESS = "|".join(f"(?<={scheme}://)" for scheme in ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "r2"))
_USER = re.compile(rf"(?<=://)(?:[^/]*@|[^/:@\[]*:(?!:|\d+(?:/|$))[^@]*@)|(?:{_PORTLESS})[^/:@]*:[^@]*@")
# Outside HTTP, a question mark that no `name=` follows is a wildcard.
_QUERY = re.compile(r"(?i)(https?://[^?#]*)[?#].*|\?[\w.-]+=.*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"""[A-Za-z0-9]{2,20}://[^\s"<>]*[^\s"<>'.,:;)]""")
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|signature|connection_string|sas", re.IGNORECASE)
_SHORTEST_SECRET = 6  # A shorter value, such as "true", would be found in ordinary words.


def is_url(source: str) -> bool:
    return _URL.match(os.fspath(source)) is not None


def local_path(source: str) -> str | None:
    """The path that a source names on this machine, or `None` if it is elsewhere."""
    if not is_url(source):
        return source
    scheme, _, path = source.partition("://")
    return path if scheme in ("file", "local") else None


def shown(source: str) -> str:
    """A source for messages and names: without a URL's user, password and query."""
    return _QUERY.sub(lambda found: found[1] or "", _USER.sub("", source)) if "://" in source else source


def without_url_secrets(text: str) -> str:
    """The text with each URL in it as `shown` gives it."""
    return _URL_IN_TEXT.sub(lambda found: shown(found[0]), text) if "://" in text else text


def scrubbed(text: str, source: str, settings: object = None) -> str:
    """A library's or a store's words, without any credential in the source, the environment or `settings`."""
    text = without_url_secrets(text.replace(source, shown(source)))
    secrets = {value for value in (*_named(dict(os.environ)), *_named(settings)) if len(value) >= _SHORTEST_SECRET}
    for user in _USER.findall(source):
        secrets.update(user[:-1].split(":", 1))
    if query := _QUERY.search(_USER.sub("", source)):
        whole = query[0][len(query[1] or "") + 1 :]
        values = (pair.split("=", 1)[-1] for pair in whole.split("&"))
        secrets.update(value for value in (whole, *values) if len(value) >= _SHORTEST_SECRET)
    for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _named(settings: object, is_secret: bool = False) -> Iterable[str]:
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _named(value, is_secret or _SECRET_NAME.search(str(name)) is not None)
    elif is_secret and isinstance(settings, str):
        yield settings
