"""The state of a loop that has fetched one batch more than it has trained on."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from batchwire.loops.states import save
from batchwire.progress import Count, Parameters, Progress
from batchwire.streams.session import Session

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


class Before(NamedTuple):
    """A loader as it was just before its latest batch. Fields are copied as dicts, since this is made at each step."""

    progress: dict[str, Any]
    counted: dict[str, Any] | None
    remote: Session
    params: Parameters


def save_before(loader: "RemoteLoader", before: Before) -> dict[str, Any]:
    """What has since been asked for the next loop, by `set_epoch` or `set_params`, still holds."""
    earlier = object.__new__(type(loader))
    vars(earlier).update(vars(loader))
    earlier._remote = before.remote
    earlier._progress = replace(Progress(**before.progress), named=loader._progress.named)
    if before.counted is not None and loader._count is not None:
        earlier._count = replace(Count(**before.counted), named=loader._count.named)
    was, now = before.params, loader._params
    since = {name: value for name, value in now.changed.items() if (name, value) not in was.changed.items()}
    earlier._params = Parameters(was.given, was.changed, since | now.pending)
    return save(earlier)
