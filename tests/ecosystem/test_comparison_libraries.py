"""The comparison that `batchwire check` makes, on other libraries' own classes: with their types sent, and without."""

import pytest
import torch

from batchwire.wire.frames import COMPACT_ENCODINGS, ENCODINGS
from batchwire_server.worker.comparison.values import differences
from tests.support.codec import round_trip

# These libraries warn as they are imported, and batchwire warns of the attributes that it loses.
pytestmark = pytest.mark.filterwarnings("ignore")


def boxes(height=10):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    return tv_tensors.BoundingBoxes([[0, 0, 20, 10]], format="XYXY", canvas_size=(height, 100))


def volume(voxel=3.0):
    data, transforms = pytest.importorskip("monai.data"), pytest.importorskip("monai.transforms")
    affine = torch.diag(torch.tensor([voxel, 3, 3, 1]))
    return data.list_data_collate([transforms.Flip(0)(data.MetaTensor(torch.ones(1, 2, 2, 2), affine=affine))] * 2)


def graphs(target=1):
    data = pytest.importorskip("torch_geometric.data")
    return data.Batch.from_data_list([data.Data(x=torch.eye(2), edge_index=torch.tensor([[0], [target]]))] * 2)


def rollout(name="step"):
    return pytest.importorskip("tensordict").TensorDict({"reward": torch.ones(2)}, batch_size=[2], names=[name])


def faults(own, served):
    return [one for one in differences(own, served) if not one.harmless]


@pytest.mark.parametrize(
    ("make", "other", "path"),
    [(boxes, 20, "canvas_size"), (volume, 1.0, "affine"), (graphs, 0, "edge_index"), (rollout, "time", "names")],
)
def test_a_typed_batch_equals_what_arrives_and_no_other(make, other, path):
    assert faults(make(), round_trip(make(), ENCODINGS)) == []
    assert any(path in one.path for one in faults(make(), round_trip(make(other), ENCODINGS)))


@pytest.mark.parametrize(("make", "lost"), [(boxes, "canvas_size"), (volume, "_meta"), (rollout, "_batch_size")])
def test_what_is_lost_without_types_is_named(make, lost):
    (one,) = faults(make(), round_trip(make(), COMPACT_ENCODINGS))
    assert (one.aspect, lost in one.served, one.unregistered) == ("type", True, type(make()).__name__)
