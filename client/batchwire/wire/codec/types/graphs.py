"""PyG's graphs, batches of them, and index tensors."""

from typing import Any, ClassVar

import torch

from batchwire.wire.codec.arrays import Unsupported
from batchwire.wire.codec.registration import full_name
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, load

_DATA = "torch_geometric.data"
_BATCH = "torch_geometric.data.batch.Batch"
_EDGE_INDEX = "torch_geometric.edge_index"
# What a graph and its stores set up for themselves.
_OF_A_GRAPH = {"_store", "_global_store", "_node_store_dict", "_edge_store_dict", "_tensor_attr_cls", "_edge_attr_cls"}
_OF_A_STORE = {"_mapping", "_parent", "_key", "_cached_attr"}


class Graph(Kind):
    """A graph or a `Batch`, as its stores: `None` names the graph's own, text a node type, and a tuple an edge type.

    A store's private attributes, such as a batch's slices, stay on the CPU, where the graph's own `to` leaves them.
    """

    tag = "graph"
    classes: ClassVar = {
        **dict.fromkeys(("Data", "HeteroData", "TemporalData"), _DATA),
        "HyperGraphData": f"{_DATA}.hypergraph_data",
    }

    def class_of(self, value: Any) -> type:
        """That of a batch's graphs. PyG makes the batch's own class from it."""
        cls = type(value)
        if _BATCH not in map(full_name, cls.__mro__):
            return cls
        if full_name(cls.__bases__[0]) != _BATCH:
            raise Unsupported(f"a {cls.__name__}, from a subclass of PyG's Batch. Collate with Batch.from_data_list")
        return cls.__bases__[-1]

    def parts(self, value: Any) -> Parts:
        stores = {store._key: store for store in value.stores}
        return {
            "is_batch": self.class_of(value) is not type(value),
            "stores": {key: dict(store._mapping) for key, store in stores.items()},
            "private": {key: own for key, store in stores.items() if (own := _without(store, _OF_A_STORE))},
            "attributes": _without(value, _OF_A_GRAPH),
        }

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        base: Any = self.known_base(cls)
        graph = object.__new__(type(load(_DATA, "Batch")(_base_cls=cls)) if parts["is_batch"] else cls)
        base.__init__(graph)
        for key, entries in parts["stores"].items():
            if key is None:
                store = graph.stores[0]
            else:
                store = graph.get_edge_store(*key) if isinstance(key, tuple) else graph.get_node_store(key)
            store._mapping.update(entries)
            vars(store).update(parts["private"].get(key, {}))
        vars(graph).update(parts["attributes"])
        return graph

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        shown = {_label(key): entries for key, entries in parts["stores"].items() if entries}
        return shown, {**{_label(key): own for key, own in parts["private"].items()}, **parts["attributes"]}

    def stays_on_cpu(self, part: str) -> bool:
        return part == "private"


def _without(holder: Any, names: set[str]) -> Parts:
    return {name: one for name, one in vars(holder).items() if name not in names}


def _label(key: Any) -> Any:
    return ITSELF if key is None else "__".join(key) if isinstance(key, tuple) else key


class GraphIndex(Kind):
    """An `EdgeIndex` or an `Index`, without its caches. `joined` tells of its pieces, and lets a batch come apart."""

    tag = "graph-index"
    classes: ClassVar = {"EdgeIndex": _EDGE_INDEX, "Index": "torch_geometric.index"}
    extensible = False

    def parts(self, value: Any) -> Parts:
        joined = value._cat_metadata and value._cat_metadata._asdict()
        if type(value).__name__ == "Index":
            return {"data": value._data, "dim_size": value.dim_size, "is_sorted": value.is_sorted, "joined": joined}
        if joined:
            joined["sort_order"] = [order and order.value for order in joined["sort_order"]]
        options = {"sparse_size": value._sparse_size, "sort_order": value.sort_order}
        return {"data": value._data, **options, "is_undirected": value.is_undirected, "joined": joined}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        data, joined = parts.pop("data"), parts.pop("joined")
        if cls.__name__ == "Index":
            index = cls(data, dim_size=parts["dim_size"], is_sorted=parts["is_sorted"])
        else:
            index = cls(data, **{name: parts[name] for name in ("sparse_size", "sort_order", "is_undirected")})
            if joined:
                joined["sort_order"] = [one and load(_EDGE_INDEX, "SortOrder")(one) for one in joined["sort_order"]]
        index._cat_metadata = load(self.classes[cls.__name__], "CatMetadata")(**joined) if joined else None
        return index

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        return {ITSELF: parts.pop("data")}, parts
