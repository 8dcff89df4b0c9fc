"""The attributes that a server exposes of its dataset, each fetched when it is first read."""

import base64
import io
import weakref
from typing import Any
from urllib.parse import quote

from batchwire.errors import ProtocolError
from batchwire.streams.session import Session
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import FrameReader

_FETCHED = weakref.WeakKeyDictionary[Session, dict[str, Any]]()


def dataset_attribute(session: Session, name: str) -> Any:
    """Raises `AttributeError` for one that is not exposed."""
    known = session.info().get("attributes")
    if known is None:
        raise AttributeError(
            f"The server at {session.url} is too old for loader.dataset.{name}. Upgrade it, and serve "
            f"Pipeline(..., expose=[{name!r}])."
        )
    if name not in known:
        raise AttributeError(
            f"loader.dataset has no attribute {name!r}. The server exposes {', '.join(known) or 'none'}. If the "
            f"dataset has it and it is data, serve Pipeline(..., expose=[{name!r}]). That gives a copy to read: "
            "changing it changes no batch, so change a transform or a setting on the server."
        )
    fetched = _FETCHED.setdefault(session, {})
    if name not in fetched:
        fetched[name] = decode_attribute(session.ask(f"/attributes/{quote(name)}", f"read loader.dataset.{name}"))
    return fetched[name]


def decode_attribute(answer: Any) -> Any:
    try:
        frame = io.BytesIO(base64.b64decode(answer["frame"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"The server's attribute cannot be read: {error!r}") from None
    message = parse_batch(FrameReader(frame.readinto).read())
    return build_batch(message, decode_arrays(message))
