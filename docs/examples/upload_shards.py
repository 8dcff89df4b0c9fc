"""Writes the source of Python's standard library, a corpus that every machine has, as Parquet shards behind a URL.

python upload_shards.py s3://corpus/python
"""

import sys
import sysconfig
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

SHARDS = 8

store, folder = fsspec.url_to_fs(sys.argv[1])
store.makedirs(folder, exist_ok=True)
modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
for shard in range(SHARDS):
    # One definition a row.
    texts = [text for path in modules[shard::SHARDS] for text in path.read_text("utf-8").split("\n\n\n") if text]
    with store.open(f"{folder}/part-{shard}.parquet", "wb") as file:
        pq.write_table(pa.table({"text": texts}), file, row_group_size=100)
print(f"Wrote {len(modules)} modules as {SHARDS} shards.")
