"""Counts, not speeds: bytes on the wire, and tokens lost to padding. Each is over one whole epoch."""

from contextlib import contextmanager

from batchwire import RemoteLoader
from tests.benchmarks.child import Child
from tests.benchmarks.relay import LOOPBACK
from tests.benchmarks.results import Result, Skipped, require
from tests.benchmarks.servers import serving, target
from tests.benchmarks.workloads import public_data, tokenizer_file, workload

_ROW = 1024


def wire(options):
    """A relay counts both directions, with HTTP's own bytes and the read-ahead into the next epoch."""
    with serving(target("pad_file")) as (server,), Child("relay:Relay", to=server.port) as relay:
        url = f"http://{LOOPBACK}:{relay.call('port')}"
        tensors = tokens = 0
        with RemoteLoader(url, "pad_file", batch_size=32, shuffle=True, retry_for=0) as loader:
            for batch in loader:
                tensors += sum(field.nbytes for field in batch.values())
                tokens += batch["attention_mask"].numpy().sum()
        sent = relay.call("bytes")
    require(tokens == len(workload("pad").tokens), "The epoch did not hold every token once.")
    result = Result(
        "Bytes in one epoch of `pad`",
        ["as tensors, MB", "on the wire, MB"],
        [[f"{tensors / 1e6:.1f}", f"{sent / 1e6:.1f}"]],
        {"tensor_bytes": tensors, "wire_bytes": sent},
    )
    result.target("bytes on the wire, against the tensors' size", sent / tensors, "at most", 1 / 6, "{:.1%}")
    return result


@contextmanager
def _unless_skipped(result, name):
    try:
        yield
    except Skipped as error:
        result.skipped[name] = str(error)


def _padded_share(url, name, bucket):
    """And the number of real tokens."""
    cells = tokens = 0
    with RemoteLoader(url, name, batch_size=32, shuffle=True, bucket=bucket, retry_for=0) as loader:
        for batch in loader:
            mask = batch["attention_mask"].numpy()
            cells, tokens = cells + mask.size, tokens + int(mask.sum())
    return 1 - tokens / cells, tokens


def _packed_share(url):
    """The tokenizer pads with id 0, which no text turns into."""
    cells = tokens = 0
    with RemoteLoader(url, "gsm8k", batch_size=32, retry_for=0) as loader:
        for batch in loader:
            ids = batch["input_ids"].numpy()
            cells, tokens = cells + ids.size, tokens + int((ids != 0).sum())
    return 1 - tokens / cells


def padding(options):
    result = Result("Padding as a share of all tokens", ["data", "batches", "padding"])
    commands = {"pad_file": target("pad_file")}
    with _unless_skipped(result, "banking77"):
        source = f"banking77={public_data('banking77/train.csv')}"
        commands["banking77"] = [source, "--text", "text", "--label", "category", "--tokenizer", tokenizer_file()]
    with _unless_skipped(result, "gsm8k"):
        source, texts = f"gsm8k={public_data('gsm8k/test.jsonl')}", ["--text", "question", "--text", "answer"]
        commands["gsm8k"] = [source, *texts, "--pack", _ROW, "--tokenizer", tokenizer_file()]
    with serving(*commands.values()) as servers:
        for name, server in zip(commands, servers, strict=True):
            if name == "gsm8k":
                share = result.figures[name] = _packed_share(server.url)
                result.rows.append([name, f"packed into rows of {_ROW:,}", f"{share:.1%}"])
                result.target("gsm8k: packed rows are full", 1 - share, "at least", 0.98, "{:.1%}")
                continue
            (plain, tokens), (share, bucketed) = (_padded_share(server.url, name, bucket) for bucket in (False, True))
            require(tokens == bucketed, f"An epoch of {name} has {tokens} tokens, but {bucketed} in buckets.")
            shown = name.removesuffix("_file")
            result.figures[shown] = {"random": plain, "bucket": share}
            result.rows += [[shown, "32 at random", f"{plain:.1%}"], [shown, "32, `bucket=True`", f"{share:.1%}"]]
            result.target(f"{shown}: padding with `bucket=True`", share, "at most", 0.03, "{:.1%}")
    return result
