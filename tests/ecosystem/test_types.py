"""The types of torchvision, MONAI, PyG and tensordict reach the trainer, and work there as they did on the server."""

import json
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate, worker

import batchwire
from batchwire import DataError, SettingsError
from batchwire.wire.codec.fields import as_array, flatten, outline
from batchwire_server import Pipeline
from batchwire_server.ipc.jobs import Preview
from batchwire_server.pipeline.torch_internals import collate_into, set_worker_info, stack_in_plain_memory
from batchwire_server.worker.preview.document import preview_json
from tests.support import assert_same
from tests.support.chats import byte_level
from tests.support.codec import built, frame_bytes, round_trip, sent, with_types

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    tv = pytest.importorskip("torchvision.tv_tensors")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    monai = pytest.importorskip("monai")
    pyg = pytest.importorskip("torch_geometric")
    td = pytest.importorskip("tensordict")
    from monai import transforms as mt
    from monai.data import MetaTensor, decollate_batch, list_data_collate
    from torch_geometric.data import Batch, Data, HeteroData, TemporalData

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Sparse")


def assert_same_fields(got, expected):
    assert type(got) is type(expected)
    assert_same(dict(flatten(got)), dict(flatten(expected)))


def detection():
    return {
        "image": tv.Image(torch.randint(256, (3, 10, 100), dtype=torch.uint8)),
        "boxes": tv.BoundingBoxes([[0, 0, 20, 10]], format="XYWH", canvas_size=(10, 100), clamping_mode="hard"),
        "mask": tv.Mask(torch.randint(3, (10, 100), dtype=torch.uint8)),
        "points": tv.KeyPoints([[1, 2]], canvas_size=(10, 100)),
        "video": tv.Video(torch.rand(2, 3, 10, 100).contiguous(memory_format=torch.channels_last)),
    }


def test_a_flip_on_the_trainer_moves_the_boxes_with_the_image():
    sample, flip = detection(), v2.RandomHorizontalFlip(1)
    got = with_types(sample)
    assert_same_fields(got, sample)
    assert vars(got["boxes"]) == vars(sample["boxes"])
    assert got["video"].is_contiguous(memory_format=torch.channels_last)
    assert flip(got)["boxes"].tolist() == [[80, 0, 20, 10]]
    assert_same_fields(flip(got), flip(sample))


def test_tv_tensors_keep_their_types_on_a_device():
    sample = detection()
    got = with_types(sample, "meta")
    assert [(type(one), one.is_meta) for one in got.values()] == [(type(one), True) for one in sample.values()]
    assert got["boxes"].canvas_size == (10, 100)


def test_a_subclass_of_a_tv_tensor_arrives_as_its_base_with_a_warning_until_it_is_registered():
    class ScoredBoxes(tv.BoundingBoxes):
        pass

    boxes = ScoredBoxes([[0, 0, 2, 1]], format="XYXY", canvas_size=(4, 4))
    with pytest.warns(UserWarning, match=r"plain BoundingBoxes.*batchwire\.register\(ScoredBoxes\)"):
        assert type(with_types(boxes)) is tv.BoundingBoxes
    batchwire.register(ScoredBoxes)
    assert_same_fields(with_types(boxes), boxes)


def test_a_client_without_types_gets_plain_tensors_and_the_log_says_so_once(caplog):
    boxes = detection()["boxes"]
    for _ in range(2):
        assert frame_bytes([boxes, "a"]) == frame_bytes([boxes.as_subclass(torch.Tensor), "a"])
    assert caplog.text.count("BoundingBoxes in the batch is sent as plain data") == 1
    with pytest.raises(DataError, match=r"batch\[0\] is a .*Data .*Upgrade batchwire on the trainer"):
        frame_bytes([graph(2)])


def test_a_trainer_without_the_library_gets_plain_tensors_with_a_warning_or_else_an_error(monkeypatch):
    boxes = detection()["boxes"]
    messages = sent([boxes]), sent(graph(2))
    monkeypatch.setitem(sys.modules, "torchvision.tv_tensors", None)
    monkeypatch.setitem(sys.modules, "torch_geometric.data", None)
    with pytest.warns(UserWarning, match=r"tv_tensors\.BoundingBoxes.*pip install torchvision.*plain tensor"):
        (plain,) = built(messages[0])
    assert (type(plain), plain.tolist()) == (torch.Tensor, boxes.tolist())
    with pytest.raises(SettingsError, match=r"Data.*pip install torch_geometric"):
        built(messages[1])


def scan(seed=0):
    values = torch.rand(1, 10, 12, 8, generator=torch.Generator().manual_seed(seed))
    return MetaTensor(values, affine=torch.diag(torch.tensor([3.0, 3, 3, 1])), meta={"filename_or_obj": f"{seed}.nii"})


def preprocessing(lazy=False):
    steps = [
        mt.Orientationd("image", "LPS"),
        mt.Spacingd("image", (2, 2, 2)),
        mt.CropForegroundd("image", "image"),
        mt.RandFlipd("image", 1),
        mt.RandRotate90d("image", 1),
        mt.RandRotated("image", 0.2, prob=1),
        mt.RandZoomd("image", 1),
        mt.RandAffined("image", prob=1, rotate_range=0.1),
        mt.OneOf([mt.Flipd("image", 0), mt.Flipd("image", 1)]),
        mt.RandSpatialCropd("image", (8, 8, 8)),
        mt.Resized("image", (6, 6, 6)),
        mt.ResizeWithPadOrCropd("image", (8, 8, 4)),
    ]
    return mt.Compose(steps, lazy=lazy).set_random_state(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lazy", [False, True])
def test_a_batch_of_scans_comes_apart_and_inverts_with_the_trainers_own_transforms(lazy):
    servers, trainers = preprocessing(lazy), preprocessing(lazy)
    batch = list_data_collate([servers({"image": scan(seed)}) for seed in range(2)])
    got = with_types(batch)
    assert_same_fields(got, batch)
    assert got["image"].is_batch
    assert_same(got["image"].meta, batch["image"].meta)
    assert list(map(type, got["image"].meta)) == list(map(type, batch["image"].meta))
    for one, expected in zip(decollate_batch(got), decollate_batch(batch), strict=True):
        assert_same_fields(inverted := trainers.inverse(one), servers.inverse(expected))
        assert inverted["image"].shape == scan().shape


def test_a_scan_is_saved_with_its_voxels(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 5, 6), np.float32), np.diag([3, 3, 3, 1])), tmp_path / "a.nii")
    batch = list_data_collate([mt.LoadImage(ensure_channel_first=True)(tmp_path / "a.nii")] * 2)
    got = with_types(batch)
    assert_same_fields(got, batch)
    mt.SaveImage(tmp_path / "out", separate_folder=False, print_log=False)(decollate_batch(got)[0])
    assert nibabel.load(tmp_path / "out/a_trans.nii.gz").header.get_zooms() == (3, 3, 3)


def test_a_scan_moves_and_its_affine_stays():
    got = with_types(scan(), "meta")
    assert got.is_meta
    assert_same(got.affine, scan().affine)


def test_monais_keys_are_text_on_a_trainer_without_monai(monkeypatch):
    message = sent({monai.utils.CommonKeys.IMAGE: 1})
    monkeypatch.setitem(sys.modules, "monai.utils.enums", None)
    assert [(type(key), key) for key in built(message)] == [(str, "image")]


def ring(nodes):
    return torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])


def graph(nodes):
    return Data(x=torch.rand(nodes, 3), edge_index=ring(nodes), y=nodes, name=f"g{nodes}")


def hetero(nodes):
    data = HeteroData(label=torch.tensor([nodes]))
    data["paper"].x, data["author"].x = torch.rand(nodes, 2), torch.rand(nodes, 1)
    data["author", "writes", "paper"].edge_index = ring(nodes)
    return data


def indexed(nodes):
    edges = pyg.EdgeIndex(ring(nodes), sparse_size=(nodes, nodes), sort_order="row")
    return Data(edge_index=edges, cluster=pyg.Index(torch.arange(nodes), dim_size=nodes), num_nodes=nodes)


def temporal(nodes):
    return TemporalData(src=torch.arange(nodes), dst=torch.arange(nodes), t=torch.arange(nodes))


@batchwire.register
class PairData(Data):
    def __inc__(self, key, value, *arguments, **options):
        return len(self.x_s) if key == "edges_s" else super().__inc__(key, value, *arguments, **options)

    def __cat_dim__(self, key, *arguments, **options):
        return 1 if key == "edges_s" else 0


def pair(nodes):
    return PairData(x_s=torch.rand(nodes, 2), edges_s=ring(nodes), num_nodes=nodes)


@pytest.mark.parametrize("make", [graph, hetero, indexed, temporal, pair])
def test_a_batch_of_graphs_comes_apart(make):
    graphs = [make(nodes) for nodes in (2, 5, 3)]
    assert_same_fields(with_types(graphs[0]), graphs[0])
    got = with_types(batch := Batch.from_data_list(graphs))
    assert_same_fields(got, batch)
    assert got.num_graphs == 3
    for one, expected in zip(got.to_data_list(), batch.to_data_list(), strict=True):
        assert_same_fields(one, expected)
        assert all(store._parent() is one for store in one.stores)


def test_an_edge_index_keeps_what_it_knows():
    got = with_types(Batch.from_data_list([indexed(2), indexed(3)]))
    assert (type(got.edge_index), type(got.cluster)) == (pyg.EdgeIndex, pyg.Index)
    assert (got.edge_index.sparse_size(), got[1].edge_index.sort_order) == ((5, 5), "row")


def test_a_graph_moves_and_its_slices_stay():
    got = with_types(Batch.from_data_list([graph(2), graph(3)]), "meta")
    assert all(one.is_meta for one in (got.x, got.edge_index, got.batch, got.ptr))
    assert got._slice_dict["x"].tolist() == [0, 2, 5]
    assert got[1].x.shape == (3, 3)


def test_a_graph_with_a_sparse_adjacency():
    graphs = [pyg.transforms.ToSparseTensor(layout=torch.sparse_csr)(graph(nodes)) for nodes in (2, 3)]
    got = with_types(batch := Batch.from_data_list(graphs))
    assert_same(got.adj_t.to_dense(), batch.adj_t.to_dense())


def test_a_subclass_of_data_must_be_registered():
    class Molecule(Data):
        pass

    for batch in Molecule(x=torch.ones(1)), Batch.from_data_list([Molecule(x=torch.ones(1))]):
        with pytest.raises(DataError, match=r"batchwire\.register\(Molecule\)"):
            with_types(batch)


@batchwire.register
@td.tensorclass
class Step:
    observation: torch.Tensor
    note: str
    reward: torch.Tensor = None


def tensordicts():
    nested = {"a": torch.rand(2, 3), "text": "hi", "inner": td.TensorDict(b=torch.rand(2, 4), batch_size=[2, 4])}
    return {
        "named": td.TensorDict(nested, [2], names=["row"]),
        "no batch size": td.TensorDict(a=torch.ones(3), device="cpu").lock_(),
        "collated": default_collate([td.TensorDict(a=torch.ones(3), text=text) for text in "ab"]),
        "stacked": torch.stack([td.TensorDict(a=torch.ones(3), text=text) for text in "ab"]),
        "lazy": td.lazy_stack([td.TensorDict(a=torch.rand(2, size), batch_size=[2]) for size in (1, 2)], 1),
        "unbatched": td.TensorDict(a=torch.ones(2), table=td.UnbatchedTensor(torch.ones(5)), batch_size=[2]),
        "tensorclass": Step(torch.rand(2, 3), "note", batch_size=[2]),
    }


@pytest.mark.parametrize("case", tensordicts())
def test_a_tensordict(case):
    batch = tensordicts()[case]
    got = with_types(batch)
    assert_same_fields(got, batch)
    assert repr(got) == repr(batch)
    assert (got.names, got.device, got.is_locked) == (batch.names, batch.device, batch.is_locked)
    if batch.batch_size:
        assert_same_fields(got[1], batch[1])
    moved = with_types(batch, "meta")
    assert moved.device == torch.device("meta")
    assert all(leaf.is_meta for _, leaf in flatten(moved) if isinstance(leaf, torch.Tensor))


def test_a_memory_mapped_tensordict_arrives_in_memory_with_no_warning(tmp_path):
    assert_same(with_types(td.TensorDict(a=torch.ones(2), batch_size=[2]).memmap(tmp_path))["a"], torch.ones(2))


def test_a_tensorclass_must_be_registered():
    class Transition(td.TensorClass):
        state: torch.Tensor

    batch = Transition(torch.ones(2), batch_size=[2])
    with pytest.raises(DataError, match=r"batchwire\.register\(Transition\)"):
        with_types(batch)
    batchwire.register(Transition)
    assert_same_fields(with_types(batch), batch)


def test_a_client_without_types_gets_a_tensordict_as_a_dict():
    assert_same(round_trip(td.TensorDict(a=torch.ones(2), batch_size=[2])), {"a": torch.ones(2)})
    with pytest.raises(DataError, match="Upgrade batchwire on the trainer"):
        frame_bytes(tensordicts()["lazy"])


def everything():
    return {**detection(), "scan": scan(), "graphs": Batch.from_data_list([hetero(2)]), "index": indexed(2)}


def test_fields_with_and_without_types():
    batch = {**everything(), **tensordicts()}
    typed, released = dict(flatten(batch)), dict(flatten(batch, typed=False))
    assert typed["boxes.canvas_size"] == (10, 100)
    assert typed["scan.affine"] is batch["scan"].affine
    assert typed["graphs.paper.x"] is batch["graphs"]["paper"].x
    assert list(typed).index("scan.meta.filename_or_obj") > list(typed).index("tensorclass.observation")
    assert list(released)[:8] == list(everything())
    assert all(released[name] is batch[name] for name in [*everything(), "lazy"])
    for leaf in [*typed.values(), *released.values(), batch["index"].edge_index]:
        assert set(outline(leaf)) == {"dtype", "shape"}
        assert as_array(leaf) is None or list(as_array(leaf).shape) == outline(leaf)["shape"]


def test_a_preview_shows_pictures_and_geometry_and_no_bookkeeping():
    batch = {**everything(), **tensordicts()}
    fields = json.loads(preview_json({"indices": [0]}, batch, Pipeline(range(1)), Preview(64, True)))["fields"]
    assert [path for path, field in fields.items() if "thumbnails" in field] == ["image", "mask", "video"]
    assert [fields[path]["values"] for path in ("boxes", "boxes.format")] == [[[0, 0, 20, 10]], "XYWH"]
    assert fields["scan.affine"]["shape"] == [4, 4]
    assert not [path for path in fields if "slice_dict" in path or ".meta." in path]


@pytest.fixture
def in_a_worker(monkeypatch):
    monkeypatch.setitem(collate.default_collate_fn_map, torch.Tensor, collate.collate_tensor_fn)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", torch.UntypedStorage._new_shared)
    monkeypatch.setattr(worker, "_worker_info", None)

    def enter():
        stack_in_plain_memory()
        set_worker_info(None, 0)

    return enter


def test_collators_give_the_same_in_a_worker_and_take_no_shared_memory(in_a_worker):
    scans, graphs, images = [scan(0), scan(1)], [graph(2), graph(3)], [tv.Image(torch.rand(3, 512, 512))] * 2
    expected = list_data_collate(scans), Batch.from_data_list(graphs), default_collate(images), default_collate(scans)
    in_a_worker()
    stacked = [collate_into(lambda size: memoryview(bytearray(size)), samples) for samples in (images, scans)]
    got = list_data_collate(scans), Batch.from_data_list(graphs), *stacked
    assert_same_fields(got, expected)
    assert not any(leaf.is_shared() for _, leaf in flatten(got) if isinstance(leaf, torch.Tensor))


def test_a_header_that_cannot_be_sent_is_left_out_of_a_meta_tensor():
    header, affine = pytest.importorskip("nibabel").Nifti1Header(), torch.eye(4, dtype=torch.float64) * 3
    scan = MetaTensor(torch.rand(1, 2, 2), affine=affine, meta={"hdr": header, "name": "a"})
    scan.push_applied_operation({"class": "Own", "extra_info": {"hook": print, "axis": 1}})
    with pytest.warns(UserWarning, match=r"without applied_operations\.extra_info\.hook, meta\.hdr,") as caught:
        got, _, last = with_types([scan, scan, torch.arange(3)])
    assert_same([got.as_tensor(), got.affine, last], [scan.as_tensor(), affine, torch.arange(3)])
    assert (len(caught), got.meta.keys(), "hdr" in scan.meta) == (1, scan.meta.keys() - {"hdr"}, True)
    assert got.applied_operations == [{"class": "Own", "extra_info": {"axis": 1}}]


def test_an_attribute_that_cannot_be_sent_is_left_out_of_a_tv_tensor():
    boxes = detection()["boxes"]
    boxes.source = object()
    with pytest.warns(UserWarning, match="BoundingBoxes in the batch arrives without source"):
        assert with_types(boxes).canvas_size == (10, 100)


def test_a_preview_of_a_batch_encoding_goes_by_its_collators_tokenizer():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), pad_token="<pad>")
    collator, texts = transformers.DataCollatorWithPadding(tokenizer), ["日本語", "文"]
    samples = [tokenizer(text) for text in texts]
    pipeline = Pipeline(samples, collate_fn=collator)
    document = preview_json({"indices": [0, 1]}, collator(samples), pipeline, Preview(64, True), samples)
    field = json.loads(document)["fields"]["input_ids"]
    assert (field["tokens"]["text"], field["tokens"]["text_guess"]) == ([f"<s>{text}" for text in texts], False)
    assert (field["samples"]["guess"], field["padding"]["share"], field["padding"]["guess"]) == (False, 6 / 20, False)
