"""The cache folder, and the samples that are kept in it so that each is decoded once.

A source keeps what is repeatable and expensive in a `SampleStore`, which it opens while it loads:

    store = SampleStore(cache_dir, name="photos", origin=str(root), identity=digest(...), size=len(paths))

    stamp = file_stamp(path)  # Before the file is read, so that a change in between is seen the next time.
    if (pixels := store.get_array(index, stamp)) is None:
        store.put_array(index, pixels := decode(path), stamp)

- `identity` covers whatever decides the content of all samples: the listing, the options, the decoder's version.
  Stores of one identity are one, across workers, servers and restarts. `stamp` covers what decides one sample.
- `origin` says what the store is of, and stays the same when the identity changes. The earlier store is then removed.
- A hit is a read-only view of the mapped file, valid for as long as it is referred to. `torch.from_numpy` warns of
  that, and a write through such a tensor ends the process.
- Nothing raises for the state of the disk. Whatever is missing, damaged or outdated is a miss, and whatever does not
  fit is not kept. `store.is_full` says that a `put` would be in vain, and `store.summary()` how much is kept.
- `--cache-mb` applies by itself. The store may be opened before workers fork, and is in use while it is referred to.

`Pipeline(cache=True)` is `samples`, on such a store, with the other modules.

The HTTP process imports `folder`, so this module imports nothing.
"""
