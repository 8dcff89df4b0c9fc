"""What a stream costs as the shards and the ranks grow in number, and the bytes that it fetches."""

import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import islice

import numpy as np
import pyarrow.parquet as pq

from batchwire import RemoteLoader
from tests.benchmarks import corpora
from tests.benchmarks.corpora import END_OF_TEXT, ROWS
from tests.benchmarks.processes import cpu_seconds, peak_memory_mb, scratch, settle
from tests.benchmarks.results import Result, Skipped, number, require, spread
from tests.benchmarks.servers import CROPPED, PACKED_BYTES, PACKED_TOKENS, serving, shards_in
from tests.benchmarks.suites.shard_races import text_corpus
from tests.support import Server, s3

_RANKS = 8
_SHARD_FIGURES = {  # With the column, its scale and the target.
    "start": ("server start, s", 1, None),
    "first": ("first batch, ms", 1000, "time to the first batch"),
    "resume": ("resume at 90%, ms", 1000, "time to resume at 90%"),
    "memory": ("peak server memory, MB", 1, "peak server memory"),
}


def _loader(server, seed, rank=0, world_size=_RANKS):
    options = {"batch_size": ROWS, "shuffle": True, "seed": seed, "retry_for": 0}
    return RemoteLoader(server.url, "shards", rank=rank, world_size=world_size, **options)


def _late_place(command):
    """From a real pass: an epoch's steps, the state at 90% of them, and the next batch's checksum."""
    with Server(*command) as server, _loader(server, 0) as loader:
        states, sums = [], []
        for batch in loader:
            states.append(loader.state_dict())
            sums.append(_checksum(batch))
    step = len(states) * 9 // 10
    return len(states), states[step - 1], sums[step]


def _checksum(batch):
    return hash(batch["input_ids"].numpy().tobytes())


def _fresh(command):
    return Server(*command, env={"BATCHWIRE_CACHE_DIR": tempfile.mkdtemp(dir=scratch())})


def _begin(command, seed, steps):
    began = time.perf_counter()
    with _fresh(command) as server:
        start = time.perf_counter() - began
        settle(server.family())
        began = time.perf_counter()
        with _loader(server, seed) as loader, closing(iter(loader)) as loop:
            next(loop)
            first = time.perf_counter() - began
            _, memory = peak_memory_mb(server.family(), lambda: sum(1 for _ in islice(loop, steps)))
    return {"start": start, "first": first, "memory": memory}


def _resume(command, state, expected):
    with _fresh(command) as server:
        settle(server.family())
        began = time.perf_counter()
        with _loader(server, 0) as loader:
            loader.load_state_dict(state)
            with closing(iter(loader)) as loop:
                batch = next(loop)
                seconds = time.perf_counter() - began
    require(_checksum(batch) == expected, "The resumed batch is not the one that followed the state.")
    return seconds


def shards(options):
    """Bytes for tokens, and a small window: the pass to 90% is then short, and no large fixed cost hides growth."""
    few, window_mb = corpora.text_shards(10, 0.05 if options.quick else 0.4), 1 if options.quick else 6
    folders = {10 * copies: corpora.linked(few, copies) for copies in (10, 100)}
    commands = {count: [shards_in(one), *PACKED_BYTES, "--shuffle-mb", window_mb] for count, one in folders.items()}
    places = {count: _late_place(command) for count, command in commands.items()}
    steps = min(steps for steps, _, _ in places.values()) * 9 // 10
    turns = {count: [] for count in commands}
    for seed in range(min(options.rounds, 3)):
        for count in sorted(commands, reverse=bool(seed % 2)):
            command, (_, state, expected) = commands[count], places[count]
            turns[count].append({**_begin(command, seed, steps), "resume": _resume(command, state, expected)})
    columns = ["shards", "MB", *(column for column, _, _ in _SHARD_FIGURES.values())]
    result = Result(f"Ten times the shards, with `shuffle_mb` {window_mb}", columns, figures={"turns": turns})
    for count, its in turns.items():
        cells = [spread([turn[figure] for turn in its], scale) for figure, (_, scale, _) in _SHARD_FIGURES.items()]
        result.rows.append([f"{count:,}", number(corpora.stored_bytes(folders[count]) / 1e6), *cells])
    for figure, (_, _, measure) in _SHARD_FIGURES.items():
        small, large = (statistics.median(turn[figure] for turn in its) for its in turns.values())
        result.target(
            f"{measure or 'server start'}, with ten times the shards", large / small, "at most", measure and 1.5
        )
    return result


def _in_step(server, seed, world_size):
    """Every rank's batches of one epoch, a step at a time, as in distributed training."""
    with ExitStack() as stack:
        loaders = [stack.enter_context(_loader(server, seed, rank, world_size)) for rank in range(world_size)]
        for step in zip(*loaders, strict=True):
            yield from step


def ranks(options):
    cpu, tokens = {1: [], _RANKS: []}, []
    with serving([shards_in(text_corpus(options)), *PACKED_TOKENS, "--shuffle-mb", 4]) as (server,):
        with closing(_in_step(server, 0, 1)) as batches:
            sum(1 for _ in islice(batches, 32))  # New workers' first batches cost more, which would flatter the ratio.
        settle(processes := server.family())
        for turn in range(min(options.rounds, 3)):
            for count in sorted(cpu, reverse=bool(turn % 2)):
                before = cpu_seconds(processes), cpu_seconds(processes[:1])
                batches = _in_step(server, 10 * turn + count, count)  # No run finds an earlier one's windows.
                tokens.append(sum(np.count_nonzero(batch["input_ids"].numpy() != END_OF_TEXT) for batch in batches))
                settle(processes)
                after = cpu_seconds(processes), cpu_seconds(processes[:1])
                cpu[count].append({"all": after[0] - before[0], "http": after[1] - before[1]})
    # The last step may be filled with repeats.
    require(max(tokens) - min(tokens) <= _RANKS * ROWS * corpora.ROW, "The runs delivered different numbers of tokens.")
    columns = ["ranks", "server CPU, s", "of which the HTTP process, s"]
    result = Result("One epoch of `text`, by the number of ranks", columns, figures={"cpu_seconds": cpu})
    for count, values in cpu.items():
        result.rows.append([str(count), *(spread([value[part] for value in values]) for part in ("all", "http"))])
    one, eight = (statistics.median(value["all"] for value in values) for values in cpu.values())
    result.target("server CPU for eight ranks, against one", eight / one, "at most", 1.3)
    return result


def _wide_parquet(folder, copies):
    """Shards that also have a column of as many bytes as the text, and the stored bytes of the text alone."""
    wide, draw, needed = corpora.made("wide"), np.random.default_rng(0), 0
    for path in corpora.shard_files(folder):
        texts = pq.read_table(path)["text"].to_pylist()
        corpora.write_parquet(wide / path.name, {"page": [draw.bytes(len(one) // 2) for one in texts], "text": texts})
        footer = pq.read_metadata(wide / path.name)
        needed += sum(footer.row_group(at).column(1).total_compressed_size for at in range(footer.num_row_groups))
    return corpora.linked(wide, copies), needed * copies


def _json_lines(folder):
    lines = corpora.made("lines")
    for path in corpora.shard_files(folder):
        rows = pq.read_table(path).to_pylist()
        (lines / f"{path.stem}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return lines


def fetched(options):
    if s3.weed() is None:
        raise Skipped(f"it {s3.MISSING}")
    text = text_corpus(options)
    lines, tars = _json_lines(text), corpora.tar_shards(4, 32 if options.quick else 384)
    sources = {
        "Parquet, one of two columns": (*_wide_parquet(text, 1 if options.quick else 4), PACKED_BYTES),
        "JSON Lines": (lines, corpora.stored_bytes(lines), PACKED_BYTES),
        "tar": (tars, corpora.stored_bytes(tars), CROPPED),
    }
    columns = ["shards", "stored MB", "needed MB", "fetched at the start, MB", "in the epoch, MB", "its requests"]
    result = Result("Bytes from an S3 server, in one epoch on eight ranks", columns)
    with s3.s3_server() as store, s3.FaultyProxy(store.port) as proxy:
        for name, (folder, needed, flags) in sources.items():
            source = shards_in(folder).replace(str(folder), store.upload(folder, folder.name))
            proxy.reset()
            with Server(source, *flags, env=store.environment(proxy.url)) as server:
                settle(server.family())
                at_start = proxy.fetched
                proxy.reset()
                require(sum(1 for _ in _in_step(server, 0, _RANKS)), "The epoch was empty.")
                sizes, requests = [corpora.stored_bytes(folder), needed, at_start, proxy.fetched], len(proxy.requests)
            require(at_start + sizes[-1] >= needed, f"The epoch of {name} fetched less than it holds.")
            result.figures[name] = dict(zip(("stored", "needed", "start", "epoch"), sizes, strict=True))
            result.rows.append([name, *(number(size / 1e6) for size in sizes), f"{requests:,}"])
            result.target(f"{name}: bytes fetched, against those needed", sizes[-1] / needed, "at most", 1.1)
    return result
