"""The texts in a dataset that may be the paths of its data."""

import os
from typing import Any

_LONGEST = 4095  # Characters.
_ALPHABET = 8  # Texts of one character. With more, a list is a vocabulary.
_ROWS_TRIED = 16


def possible_paths(items: list[Any]) -> set[str]:
    """In a vocabulary, "." and "~" are tokens rather than folders."""
    texts = {one for one in items if type(one) is str and len(one) <= _LONGEST}
    if (marks := texts & {".", "..", "~"}) and sum(len(one) == 1 for one in texts) > _ALPHABET:
        return texts - marks
    return texts


def paths_in_column(value: Any) -> set[str]:
    """Of an Arrow array of paths. pandas keeps its texts in those, and they pickle as bytes."""
    if type(value).__module__ != "pyarrow.lib" or not type(value).__name__.endswith(("StringArray", "StringViewArray")):
        return set()
    some = (value[at].as_py() for at in range(0, len(value), len(value) // _ROWS_TRIED + 1))
    return possible_paths(value.to_pylist()) if any(text and os.path.exists(text) for text in some) else set()
