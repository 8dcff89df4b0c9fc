"""Pipelines of real libraries, through two servers: one with one worker, and one with two.

The libraries take long to import, so that is left to the tests, and only the process that runs this file pays for it.
"""

from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import SubsetRandomSampler

from batchwire import RemoteLoader, SettingsError
from tests.support import Server, wait_until
from tests.support.loading import drawn, flat

# Each is MODULE.FUNCTION in tests/support/libraries, less the module's `with_`.
FIXED = [
    *("torchvision.evaluation", "torchvision.channels_last", "torchvision.pil_images"),
    "timm.prefetched_evaluation",
    "monai.resampled",
    *("pyg.graphs", "pyg.graph_lists", "pyg.graph_pairs", "pyg.heterogeneous", "pyg.random_nodes"),
    *("tensordict.as_dataset", "tensordict.as_batch"),
    "transformers.translation",
    *("torch.sparse_coo", "torch.sparse_csr", "torch.jagged"),
    *("files.hdf5_lazy", "files.hdf5_open", "files.lmdb_records", "files.flac", "files.pyav"),
]
RANDOM = [
    *("torchvision.image_folder", "torchvision.mixup_cutmix", "torchvision.detection", "torchvision.segmentation"),
    *("torchvision.instance_masks", "torchvision.keypoints", "torchvision.video"),
    "detr.padded_scenes",
    *("timm.rand_augment", "timm.prefetched", "timm.fast_mixup", "timm.augmentation_splits"),
    *("monai.cached_patches", "monai.threaded", "monai.padded_foreground"),
    *("albumentations.unseeded", "albumentations.seeded", "albumentations.boxes"),
    *("pyg.jittered_graphs", "pyg.neighbourhoods", "pyg.events"),
    "tensordict.memory_mapped",
    *("transformers.masked_words", "transformers.masked_words_seeded"),
    "torch.worker_generator",
    "files.opencv",
]
OTHERS = [
    *("torchvision.one_box", "monai.noise"),
    *("timm.uint8_evaluation", "timm.scheduled_sizes", "timm.ordered_shards", "timm.repeated_shards"),
]
# What each refusal must name.
REFUSED = {
    "monai.threaded_repeats": "ThreadDataLoader.__iter__",
    "pyg.neighbourhoods_filtered_late": "NodeLoader._get_iterator",
    "timm.multi_epochs": "MultiEpochsDataLoader.__iter__",
}
SEED = 7
START_SECONDS = 400  # Each server imports every library and tries every pipeline, while other tests share the cores.

pytestmark = [
    pytest.mark.timeout(START_SECONDS + 180),
    pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta"),  # torch's own, of any such tensor.
]
each_pipeline = pytest.mark.parametrize("name", FIXED + RANDOM)


def support(module):
    return pytest.importorskip(f"tests.support.libraries.{module}")


def builder(name):
    library, function = name.split(".")
    return getattr(support(f"with_{library}"), function)


def target(name):
    return f"{name}=tests.support.libraries.with_{name.replace('.', ':')}"


@contextmanager
def started(servers):
    with ExitStack() as stack:
        for server in servers.values():
            stack.push(server.start(wait=False))
        yield servers


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    support("files").write_all(folder := tmp_path_factory.mktemp("libraries"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIBRARY_FILES", str(folder))
        yield folder


@pytest.fixture(scope="module")
def servers(files):
    """By their number of workers. While they start, the trainer imports its libraries, as a script would have."""
    targets = [target(name) for name in FIXED + RANDOM + OTHERS]
    with started({workers: Server(*targets, "--workers", workers) for workers in (1, 2)}) as servers:
        for name in FIXED + RANDOM:
            builder(name)
        for server in servers.values():
            wait_until(server._announcement, START_SECONDS, "the server to be ready")
            server.wait_until_ready()
        yield servers


@pytest.fixture
def connect(servers):
    def connect(name, workers=2, **options):
        loaders.append(RemoteLoader(servers[workers].url, name, **{"seed": SEED, **options}))
        return loaders[-1]

    loaders = []
    yield connect
    for loader in loaders:
        loader.close()


@cache
def local(name):
    return support("local").Local(builder(name))


def facts(batches):
    return list(map(support("facts").facts, batches))


def assert_equal(got, expected):
    found = support("facts").differences(got, expected)
    assert not found, "\n".join(found[:10])


@each_pipeline
def test_equal_to_the_local_loader(connect, name):
    loader, own = connect(name), local(name)
    for epoch in range(2):
        order, batches = zip(*((loader.last.indices, batch) for batch in loader), strict=True)
        assert_equal(facts(batches), facts(own.batches(SEED, epoch, order)))
        assert list(map(len, order)) == list(map(len, own.order))
        assert len(set(flat(order))) == len(flat(order))
        assert (list(order) == own.order) == (flat(own.order) == sorted(flat(own.order)))


@each_pipeline
def test_the_same_for_one_worker_and_two(connect, name):
    one, two = connect(name, workers=1), connect(name, workers=2)
    for _ in range(2):
        assert_equal(facts(one), facts(two))


@each_pipeline
def test_exact_on_resume_at_the_other_server(connect, name):
    unbroken, resumed = connect(name, workers=1), connect(name, workers=2, seed=None)
    unbroken.set_epoch(3)
    loop = iter(unbroken)
    assert len(list(islice(loop, 2))) == 2
    resumed.load_state_dict(unbroken.state_dict())
    rest = facts(loop)
    assert len(rest) == len(unbroken) - 2 > 0
    assert_equal(facts(resumed), rest)
    assert_equal(facts(resumed), facts(unbroken))


@pytest.mark.parametrize("name", RANDOM)
def test_random_pipelines_differ_in_each_batch_and_epoch(connect, name):
    """Every draw is of one sample, so batches can differ only by their randomness."""
    loader = connect(name, sampler=SubsetRandomSampler([1] * 12), batch_size=4)
    batches = facts(loader) + facts(loader)
    assert len(batches) == 6
    assert all(batches.count(batch) == 1 for batch in batches)


def test_loaders_whose_own_loop_changes_the_batches_are_refused_by_name(files):
    with started({name: Server(target(name)) for name in REFUSED}) as servers:
        for name, server in servers.items():
            assert server.process.wait(START_SECONDS) == 1
            assert f"Cannot serve {name!r}: {REFUSED[name]} " in server.output


def test_timms_schedule_of_image_sizes_is_refused_at_the_first_batch(connect):
    with pytest.raises(SettingsError, match=r"The sampler of 'timm.scheduled_sizes'.*Only integer indices"):
        connect("timm.scheduled_sizes").peek()


def test_a_flip_on_the_trainer_moves_the_box_with_the_image(connect):
    from torchvision.transforms import v2

    (image,), (annotations,) = v2.RandomHorizontalFlip(p=1)(*connect("torchvision.one_box").peek())
    assert image[0, 0, 0] == 99
    assert annotations["boxes"].tolist() == [[80, 0, 100, 10]]


def test_an_image_folder_gives_its_labels_and_their_names(connect):
    loader, folder = connect("torchvision.image_folder"), local("torchvision.image_folder").loader.dataset
    assert loader.dataset.classes == loader.label_names == folder.classes == ["ant", "bee"]
    assert loader.dataset.class_to_idx == folder.class_to_idx
    balanced = connect("torchvision.image_folder", sampler="balanced")
    assert {int(label) for _, labels in balanced for label in labels} == {0, 1}


def test_a_registered_class_keeps_its_methods_on_a_device(connect):
    samples, targets = connect("detr.padded_scenes", device="meta").peek()
    images, mask = samples.decompose()
    assert images.is_meta and mask.is_meta and targets[0]["boxes"].is_meta
    assert targets[0]["path"].is_file()


def test_timms_prefetcher_also_works_on_the_trainer(connect):
    from timm.data.loader import PrefetchLoader

    wrapped = PrefetchLoader(connect("timm.uint8_evaluation"), device=torch.device("cpu"))
    assert_equal(facts(wrapped), facts(connect("timm.prefetched_evaluation")))


def test_a_scan_is_saved_with_its_voxel_size(connect, tmp_path):
    import nibabel
    from monai.data import decollate_batch
    from monai.transforms import SaveImage

    scan = decollate_batch(connect("monai.resampled").peek())[1]
    SaveImage(tmp_path, separate_folder=False, print_log=False)(scan["image"])
    assert nibabel.load(tmp_path / "image1_trans.nii.gz").header.get_zooms() == (3, 3, 3)


def test_the_trainer_inverts_a_prediction_onto_the_original_scan(connect, files):
    import nibabel
    from monai.data import decollate_batch
    from monai.transforms import Invertd

    def inverted(batch, transform):
        batch["prediction"] = batch["label"].float()
        invert = Invertd("prediction", transform, orig_keys="image")
        return [invert(scan)["prediction"] for scan in decollate_batch(batch)]

    own, original = local("monai.resampled"), nibabel.load(files / "volumes/label0.nii.gz")
    got = inverted(connect("monai.resampled").peek(), support("with_monai").preparation())
    assert got[0].shape[1:] == original.shape
    np.testing.assert_allclose(got[0].affine, original.affine, atol=1e-6)
    assert_equal(facts(got), facts(inverted(own.batches(SEED, 0, [[0, 1]])[0], own.loader.dataset.transform)))


@pytest.mark.parametrize("name", ["pyg.graphs", "pyg.heterogeneous", "pyg.graph_pairs"])
def test_a_batch_of_graphs_comes_apart_again(connect, name):
    loader = connect(name)
    batch = next(iter(loader))
    (own,) = local(name).batches(SEED, 0, [loader.last.indices])
    assert batch.num_graphs == 4
    assert_equal(facts(batch.to_data_list()), facts(own.to_data_list()))


@pytest.mark.parametrize("workers", [1, 2])
def test_monai_draws_other_noise_for_every_sample(connect, workers):
    images = torch.cat([batch["image"].as_tensor() for batch in connect("monai.noise", workers)])
    assert len(images) == len(images.unique(dim=0)) == 400


@pytest.mark.parametrize("workers", [1, 2])
def test_a_generator_made_in_each_worker_never_repeats(connect, workers):
    loader = connect("torch.worker_generator", workers)
    draws = torch.cat([*loader, *loader])
    assert len(draws) == len(draws.unique()) == 800


def test_two_ranks_share_all_samples_of_a_sampler_that_was_made_for_one(connect):
    ranks = [flat(drawn(connect("timm.ordered_shards", rank=rank, world_size=2))) for rank in range(2)]
    assert list(map(len, ranks)) == [256, 256]
    assert sorted(flat(ranks)) == list(range(512))


def test_two_ranks_draw_what_they_would_locally_with_repeated_augmentation(connect):
    for epoch in range(2):
        remote = [connect("timm.repeated_shards", rank=rank, world_size=2) for rank in range(2)]
        own = [builder("timm.repeated_shards")(rank) for rank in range(2)]
        for loader in remote + own:
            loader.sampler.set_epoch(epoch)
        assert list(map(len, remote)) == list(map(len, own))
        assert sorted(torch.cat(flat(remote)).tolist()) == sorted(torch.cat(flat(own)).tolist())


def test_the_servers_warn_of_no_pipeline(servers):
    for server in servers.values():
        warnings = [line for line in server.output.splitlines() if "WARNING" in line]
        assert not [line for line in warnings if any(name in line for name in FIXED + RANDOM + OTHERS)]
