"""Rewrites a CoNLL file, which has a word and its tag on each line, as JSON Lines with a sentence on each."""

import json
import sys
from itertools import groupby

source, target = sys.argv[1:]
with open(source, encoding="utf-8") as lines, open(target, "w", encoding="utf-8") as output:
    # Sentences are parted by a line that is empty, or holds only a tab.
    for is_gap, sentence in groupby(lines, str.isspace):
        if not is_gap:
            words, tags = zip(*(line.rstrip("\n").split("\t") for line in sentence), strict=True)
            print(json.dumps({"words": words, "tags": tags}), file=output)
