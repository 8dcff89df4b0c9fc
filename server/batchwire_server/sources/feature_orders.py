"""One order of features for tables that have the same columns in different orders."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchwire_server.sources.storage.urls import shown

_log = logging.getLogger("batchwire")


class FeatureColumns(NamedTuple):
    """The feature columns of a table whose order the options leave open. A key is a name without its spelling."""

    names: Mapping[str, str]  # By key, in the table's own order.
    training_keys: Sequence[str]  # In the order of the table that `labels_from` names, if any.


class FeatureOrders:
    """The order of each set of feature columns: that of the training file, else of the first table that has the set."""

    def __init__(self) -> None:
        self._first: dict[frozenset[str], tuple[Sequence[str], str]] = {}

    def other_order(self, source: str, columns: FeatureColumns) -> list[str] | None:
        """The table's columns in the order to serve them, where that is not its own."""
        own, together = list(columns.names), frozenset(columns.names)
        if together == frozenset(columns.training_keys):
            self._first[together] = columns.training_keys, "the training file"
        keys, origin = self._first.setdefault(together, (own, shown(source)))
        if list(keys) == own:
            return None
        _log.info("%s has its features in another order than %s, and is served in that one.", shown(source), origin)
        return [columns.names[key] for key in keys]
