"""Zephon, which tokenizes and packs Parquet shards in the trainer's threads or in processes of its own."""

import multiprocessing
import os
import tempfile
from contextlib import closing

from tests.benchmarks.contenders.base import peer
from tests.benchmarks.contenders.epochs import TextEpochs
from tests.benchmarks.corpora import END_OF_TEXT, GPT2, ROW, ROWS, gpt2
from tests.benchmarks.processes import scratch


class _FastCall:
    """What Zephon asks of a tokenizer, by the call that batchwire uses. transformers' also works out offsets."""

    name_or_path, pad_token, eos_token, eos_token_id = GPT2, None, None, END_OF_TEXT

    def __init__(self):
        self._tokenizer = gpt2()

    def __call__(self, texts, **_):
        return {"input_ids": [one.ids for one in self._tokenizer.encode_batch_fast(texts)]}

    def __deepcopy__(self, _):
        return self  # Threads may share it, and a copy costs as much as loading it.


class Zephon(TextEpochs):
    package = "zephon"

    def __init__(self, *arguments, **options):
        os.environ["ZEPHON_CATALOG_DIR"] = tempfile.mkdtemp(dir=scratch())
        self._zephon, self._io, self._work = map(peer, ("zephon", "zephon.io", "zephon.work"))
        super().__init__(*arguments, **options)

    def settings(self):
        few = self.workers[0]
        return [
            {"runner": "threads", "workers": few, "shuffle": "buffer"},
            {"runner": "threads", "workers": few, "shuffle": "pointers"},
            {"runner": "process", "workers": few, "shuffle": "buffer"},
            {"runner": "threads", "workers": 2 * few, "shuffle": "buffer"},
        ]

    def starts_workers(self, setting):
        return setting["runner"] == "process"

    def tokenizer(self):
        return _FastCall()

    def prepare(self, corpus, runner, workers, shuffle):
        """It can shuffle records in a buffer, or pointers to them, for which it needs its cache of row groups."""
        dataset, tokenizer = self._io.Dataset.from_path("text", str(self.folders[corpus])), self.tokenizer()
        window, by_pointers = self.windows[corpus], shuffle == "pointers"

        def epoch(seed):
            source = self._work.StaticMixtureWorkSource(
                [dataset],
                {"text": 1.0},
                seed=seed,
                shuffle_block_size=window if by_pointers else None,
                exhausted_policy="redistribute",
            )
            pipeline = self._zephon.Pipeline(source).fetch(parallelism=1, max_batch=256)
            if not by_pointers:
                pipeline.shuffle(window, seed=seed)
            pipeline.tokenize(
                tokenizer,
                field="text",
                add_attention_mask=False,
                special_tokens="eos",
                return_tensors="np",
                parallelism=workers,
            )
            pipeline.pack_flat(ROW, algorithm="wrap").batch(ROWS, drop_last=False)
            with tempfile.TemporaryDirectory(dir=scratch(), ignore_cleanup_errors=True) as cache:
                pipeline.options(
                    runner=runner,
                    mp_context=multiprocessing.get_context("fork"),
                    auto_validation="off",
                    io_options={"parquet": {"rg_cache": {"root": cache} if by_pointers else False}},
                )
                with closing(iter(pipeline)) as batches:
                    for batch in batches:
                        yield batch.to_training()

        return epoch


class Stock(Zephon):
    """With transformers' tokenizer, which is what its `tokenizer_id` loads."""

    def __init__(self, *arguments, **options):
        self._tokenizers = peer("transformers").AutoTokenizer
        super().__init__(*arguments, **options)
        self._saved = tempfile.mkdtemp(dir=scratch())
        self._tokenizers.from_pretrained(GPT2).save_pretrained(self._saved)

    def settings(self):
        return super().settings()[:3]

    def tokenizer(self):
        return self._tokenizers.from_pretrained(self._saved)
