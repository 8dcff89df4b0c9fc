"""One set and order of features for tables that have the same columns."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from batchwire_server.sources.storage.urls import shown

_log = logging.getLogger("batchwire")


class FeatureColumns(NamedTuple):
    """The feature columns of a table whose order the options leave open. A key is a name without its spelling."""

    source: str
    names: Mapping[str, str]  # By key, in the table's own order.
    ids: Mapping[str, str]  # The columns that were left out as bookkeeping, by key.
    training: "FeatureColumns | None" = None  # Those of the table that `labels_from` names.

    def is_like(self, other: "FeatureColumns") -> bool:
        """Values that repeat in a large file may all differ in a small one, and look like ids there."""
        ours, theirs = self.names.keys(), other.names.keys()
        return bool(ours & theirs) and ours - theirs <= other.ids.keys() and theirs - ours <= self.ids.keys()


class FeatureOrders:
    """The features of each table: as its training file is served, else as the first table that is like it."""

    def __init__(self) -> None:
        self._served: list[tuple[FeatureColumns, FeatureColumns]] = []  # Each table, and the one that it follows.

    def other_order(self, columns: FeatureColumns) -> list[str] | None:
        """The table's columns in the order to serve them, where that is not its own."""
        model = first = next((model for _, model in self._served if columns.is_like(model)), columns)
        training = columns.training if columns.training and columns.is_like(columns.training) else None
        source = (training or columns).source
        known = (model for table, model in self._served if table.source == source and columns.is_like(model))
        model = next(known, training or first)
        if training:
            self._served.append((training, model))
        self._served.append((columns, model))

        name, origin = shown(columns.source), shown(model.source)
        if first is not columns and list(first.names) != list(model.names):
            _log.warning(
                "%s is served with its features as %s has them, and %s is not. "
                "If both are for one model, give them the same --labels-from or --features.",
                *(name, origin, shown(first.source)),
            )
        if list(model.names) == list(columns.names):
            return None
        served = [{**columns.ids, **columns.names}[key] for key in model.names]
        message = f"{name} is served with its features as {origin} has them: {', '.join(map(repr, served[:10]))}"
        message += " and so on." if len(served) > 10 else "."
        if model is training or (training and list(model.names) == list(training.names)):
            _log.info("%s", message)
        else:  # Its batches then depend on what else is served.
            _log.warning("%s Served alone, it would differ. To settle them, set --labels-from or --features.", message)
        return served
