"""Other libraries' sharding samplers, image folders and collators, in this process."""

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Subset

from batchwire import SettingsError
from batchwire_server import Pipeline, mix, packed
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.user_samplers import run_sampler

TIMM, HF = "timm.data.distributed_sampler", "transformers.trainer_pt_utils"
VIDEO, MONAI = "torchvision.datasets.samplers", "monai.data.samplers"


def served(size, **options):
    return run_sampler(Fetcher("train", Pipeline(DataLoader(range(size), **options))), None, 0, 0, 10**6)


@pytest.mark.parametrize(
    ("module", "make"),
    [
        (TIMM, lambda m, data, ranks, rank: m.OrderedDistributedSampler(data, ranks, rank)),
        (VIDEO, lambda m, data, ranks, rank: m.DistributedSampler(data, ranks, rank, shuffle=True, group_size=2)),
        (HF, lambda m, data, ranks, rank: m.ShardSampler(data, 8, num_processes=ranks, process_index=rank)),
        (HF, lambda m, data, ranks, rank: m.DistributedLengthGroupedSampler(8, None, ranks, rank, lengths=[*data])),
        (MONAI, lambda m, data, ranks, rank: m.DistributedSampler(data, False, ranks, rank)),
    ],
    ids=["timm", "video", "shard", "grouped", "uneven"],
)
@pytest.mark.parametrize(("size", "ranks", "rank"), [(512, 2, 0), (514, 3, 2)])
def test_every_sample_comes_once(module, make, size, ranks, rank):
    sampler = make(pytest.importorskip(module), range(size), ranks, rank)
    assert sorted(served(size, sampler=sampler, batch_size=8)[0]) == list(range(size))


@pytest.mark.parametrize(("ranks", "repeats"), [(2, 3), (2, 4), (4, 3), (1, 3)])
def test_timms_repeated_augmentation_gives_each_rank_its_local_batches(ranks, repeats):
    kind = pytest.importorskip(TIMM).RepeatAugSampler
    samplers = [kind(range(600), ranks, rank, num_repeats=repeats) for rank in range(ranks)]
    batches = served(600, sampler=samplers[0], batch_size=8)[0].reshape(-1, 8)
    for rank, sampler in enumerate(samplers):
        assert batches[rank::ranks].tolist() == list(BatchSampler(sampler, 8, False))


def test_monais_weighted_sampler_draws_for_every_rank():
    kind = pytest.importorskip(MONAI).DistributedWeightedRandomSampler
    assert len(served(512, sampler=kind(range(512), [1] * 512, num_replicas=2, rank=0))[0]) == 512


@pytest.mark.parametrize("split", [False, True])
def test_accelerates_shard_gives_the_batches_of_every_process(split):
    kind = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    shards = [kind(BatchSampler(range(50), 4, False), 2, rank, split) for rank in range(2)]
    indices, bounds = served(50, batch_sampler=shards[1])
    batches = [batch.tolist() for batch in np.split(indices, bounds[1:-1])]
    assert [batches[0::2], batches[1::2]] == list(map(list, shards))


@pytest.fixture
def folder(tmp_path):
    kind = pytest.importorskip("torchvision.datasets").ImageFolder

    def make(*names, kind=kind, **options):
        for number, name in enumerate(names):
            (place := tmp_path / "-".join(names) / name).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2)).save(place / f"{number}.png")
        return kind(tmp_path / "-".join(names), **options)

    return make


def test_an_image_folder_gives_the_labels_that_its_samples_carry(folder):
    photos = folder("cat", "cat", "dog", "eel")
    del photos.samples[0]  # As scripts filter one, which leaves `targets` behind.
    pipeline = Pipeline(DataLoader(subset := Subset(Subset(photos, [2, 1, 0]), [0, 2])))
    assert pipeline.labels.tolist() == [label for _, label in subset] == [2, 0]
    assert pipeline.label_names == pipeline.attributes["classes"] == ["cat", "dog", "eel"]
    assert (pipeline.fingerprinted_labels, Pipeline(subset, labels=[1, 0]).fingerprinted_labels) == (None, [1, 0])


def test_a_folder_that_may_change_its_labels_gives_none(folder):
    class Merged(type(folder("cat"))):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 0

    for photos in (folder("cat", "dog", kind=Merged), folder("cat", "dog", target_transform=lambda label: 1 - label)):
        assert (Pipeline(photos).labels, Pipeline(photos).label_names) == (None, None)


def test_a_mix_of_folders_keeps_its_fingerprint_and_warns_of_other_classes(folder, caplog):
    def mixed(other):
        return mix({"a": folder("cat", "dog"), "b": other}, {"a": 1, "b": 1})

    same = mixed(Pipeline(folder("cat", "dog"), labels=[0, 1]))
    assert (same.label_names, same.fingerprinted_labels, caplog.text) == (["cat", "dog"], None, "")
    assert mixed(folder("ant", "bee")).label_names is None
    assert "One label stands for different classes" in caplog.text


def test_transformers_collators_pack_as_no_collator_does_unless_they_mask():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(40)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", mask_token="2")
    documents = [{"input_ids": [*range(3, 20 + extra), 1]} for extra in range(8)]  # It pads with the end of text.

    def rows(collate):
        return [row["labels"].tolist() for row in packed(Pipeline(documents, collate_fn=collate), 64).dataset]

    for collate in (
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=16),
        transformers.DataCollatorWithPadding(tokenizer),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        transformers.DataCollatorWithFlattening(),
        transformers.default_data_collator,
    ):
        assert rows(collate) == rows(None)
    with pytest.raises(SettingsError, match="DataCollatorForLanguageModeling leaves tokens"):
        rows(transformers.DataCollatorForLanguageModeling(tokenizer))
