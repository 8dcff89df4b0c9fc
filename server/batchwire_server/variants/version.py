"""A version of the user's code: its files' text, and what its targets take."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from batchwire.errors import NotFoundError
from batchwire_server.ipc.code import Files
from batchwire_server.ipc.loading import Stock
from batchwire_server.sources.python.offer import Offer

_IMPORT = re.compile(rb"^\s*from\s.*\([^()]*\)|^\s*(?:from|import)\s.*|import_module\(.*", re.MULTILINE)
_WORD = re.compile(rb"\w+")


class Version:
    """The code as it was at one moment. Any of its variants can be built again from it."""

    def __init__(self, files: Files) -> None:
        self.files = files  # Also those beside the targets that nothing has imported yet.
        self.used: set[str] = set()
        self.hidden: set[str] = set()  # Those that only a variant's build has shown to be used.
        self.offers: dict[str, Offer] = {}  # With no trainer's parameters.
        self.read: dict[str, frozenset[str]] = {}  # By target: attributes of namespaces that some build has read.
        self.code = ""  # Its name, on a server that reloads.

    def learn(self, stock: Stock, is_base: bool) -> None:
        if is_base and not self.offers:
            self.offers = stock.offers
        for name, offer in stock.offers.items():
            self.read[name] = self.read.get(name, frozenset()) | (offer.read or frozenset())
        for path, text in stock.imported.items():
            self.files.setdefault(path, text)
        if not is_base:
            self.hidden |= stock.imported.keys() - self.used
        self.used |= self.reached_from(stock.imported.keys() - self.used)

    def reached_from(self, paths: Iterable[str]) -> set[str]:
        """These, and the files that their imports name, since a worker may import one only for a rare sample."""
        reached, found = set[str](), self.files.keys() & paths
        while found:
            reached |= found
            lines = (line for path in found for line in _IMPORT.findall(self.files[path]))
            words = {word.decode() for line in lines for word in _WORD.findall(line)}
            found = {path for path in self.files.keys() - reached if _module_name(path) in words}
        return reached

    def name_it(self) -> None:
        """By content, so that replicas with the same code agree."""
        entries = sorted((Path(path).name, self.files[path]) for path in self.used)
        self.code = hashlib.sha256(repr(entries).encode()).hexdigest()[:12]

    def target_of(self, name: str) -> str:
        """The target that is, gives or may give what has this name."""
        for target, offer in self.offers.items():
            if name == target or name in offer.datasets:
                return target
        may = [
            one for one, offer in self.offers.items() if name.startswith(f"{one}.") and (offer.open or offer.opens_all)
        ]
        if not may:
            known = [name for target, offer in self.offers.items() for name in offer.datasets or [target]]
            raise NotFoundError(f"There is no dataset named {name!r}. This server has: {', '.join(known)}.")
        return max(may, key=len)


def _module_name(path: str) -> str:
    file = Path(path)
    return file.parent.name if file.stem == "__init__" else file.stem
