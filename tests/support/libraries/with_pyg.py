"""PyG's loaders: of many small graphs, and of parts of one large graph."""

import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data, HeteroData, InMemoryDataset, TemporalData
from torch_geometric.loader import DataListLoader, DataLoader, NodeLoader, RandomNodeLoader, TemporalDataLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput

import batchwire
from tests.support.libraries import SAMPLES


def graph(number, nodes=None):
    nodes, own = nodes or 4 + number % 5, torch.Generator().manual_seed(number)
    return Data(
        x=torch.rand(nodes, 3, generator=own),
        edge_index=torch.randint(nodes, (2, 3 * nodes), generator=own),
        edge_attr=torch.rand(3 * nodes, 2, generator=own),
        pos=torch.rand(nodes, 3, generator=own),
        y=torch.tensor([number % 2]),
        name=f"graph {number}",
    )


class Shapes(InMemoryDataset):
    def __init__(self, transform=None):
        super().__init__(None, transform)
        self.data, self.slices = self.collate([graph(number) for number in range(SAMPLES)])


def graphs():
    return DataLoader(Shapes(), batch_size=4, shuffle=True, follow_batch=["edge_attr"])


def jittered_graphs():
    steps = T.Compose([T.RandomJitter(0.05), T.RandomRotate(30, axis=2), T.RandomFlip(0), T.ToUndirected()])
    return DataLoader(Shapes(steps), batch_size=4, shuffle=True)


def graph_lists():
    return DataListLoader(Shapes(), batch_size=4)


def _citations(number):
    papers, made = graph(number), HeteroData()
    made["paper"].x, made["author"].x, made.year = papers.x, papers.pos[:2], torch.tensor([2000 + number])
    made["paper", "cites", "paper"].edge_index = papers.edge_index
    made["author", "writes", "paper"].edge_index = torch.tensor([[0, 1, 1], [0, 1, 2]])
    return made


def heterogeneous():
    return DataLoader([_citations(number) for number in range(SAMPLES)], batch_size=4, shuffle=True)


@batchwire.register
class GraphPair(Data):
    """Two graphs in one, each numbered on its own."""

    def __inc__(self, key, value, *args, **kwargs):
        if key.startswith("edge_index_"):
            return len(self[key.replace("edge_index", "x")])
        return super().__inc__(key, value, *args, **kwargs)


def graph_pairs():
    pairs = [(graph(number), graph(number + 1)) for number in range(SAMPLES)]
    made = [
        GraphPair(x_s=s.x, edge_index_s=s.edge_index, x_t=t.x, edge_index_t=t.edge_index, num_nodes=0) for s, t in pairs
    ]
    return DataLoader(made, batch_size=4, follow_batch=["x_s", "x_t"])


def random_nodes():
    return RandomNodeLoader(graph(0, nodes=40), num_parts=4, shuffle=True)


def events():
    steps = torch.arange(40)
    stream = TemporalData(src=steps % 7, dst=10 + steps * 3 % 40, t=steps * 60, msg=graph(0, nodes=40).x)
    return TemporalDataLoader(stream, batch_size=10, neg_sampling_ratio=1.0)


class OneHop(BaseSampler):
    """A random half of the edges into the seed nodes. `NeighborSampler` itself needs pyg-lib, which PyPI lacks."""

    def __init__(self, edge_index):
        self.edge_index = edge_index

    def sample_from_nodes(self, index, **_):
        sources, targets = self.edge_index
        edge = (torch.isin(targets, index.node) & (torch.rand(len(targets)) < 0.5)).nonzero().flatten()
        node = torch.cat([index.node, sources[edge][~torch.isin(sources[edge], index.node)].unique()])
        row, col = ((ends[edge, None] == node).int().argmax(1) for ends in (sources, targets))
        return SamplerOutput(node, row, col, edge, metadata=(index.input_id, index.time))

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError("It is for nodes only.")


def _neighbourhoods(**options):
    large = graph(0, nodes=40)
    return NodeLoader(large, OneHop(large.edge_index), transform=T.RandomJitter(0.05), batch_size=10, **options)


def neighbourhoods():
    """`NodeLoader` is the class that `NeighborLoader` and `HGTLoader` give their samplers to."""
    return _neighbourhoods(shuffle=True)


def neighbourhoods_filtered_late():
    """Its iterator, and not its collate function, joins the sampled nodes with their features."""
    return _neighbourhoods(filter_per_worker=False)
