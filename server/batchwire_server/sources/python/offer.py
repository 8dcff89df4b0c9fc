"""An offer: what a target takes from trainers, and what one call of it gave. Any process may import this."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from batchwire.errors import SettingsError
from batchwire.wire.params import NAMESPACE, UNSENT, Params, same, to_text, unpack


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A target's signature and its result, as data. `args.size` names an attribute of the namespace `args`."""

    takes: tuple[str, ...] = ()
    takes_any: bool = False  # It has **kwargs.
    required: tuple[str, ...] = ()
    defaults: Params = field(default_factory=dict)  # Those that are plain data.
    fixed: Params = field(default_factory=dict)  # By --arg. They may be secrets, and are never shown.
    opened: tuple[str, ...] = ()  # By --param.
    opens_all: bool = False  # By the decorator.
    own: tuple[str, ...] = ()  # Parameters that the decorator sends, and that are no arguments.

    datasets: tuple[str, ...] = ()  # Empty where it has not been called.
    failure: str = ""  # Why an offloaded function gave none with its defaults, which trainers need not use.
    shape: Any = None  # Of what it returned, for the trainer to rebuild.
    read: frozenset[str] | None = None  # The attributes of namespaces that the result rests on. Default: all.
    digest: str = ""  # Of the arguments, for the fingerprint.

    def has(self, name: str) -> bool:
        return self.takes_any or name in self.own or name.partition(".")[0] in self.takes

    def is_fixed(self, name: str) -> bool:
        return name in self.fixed or name.partition(".")[0] in self.fixed

    @property
    def open(self) -> list[str]:
        names = [*self.takes * self.opens_all, *filter(self.has, self.opened)]
        return [name for name in dict.fromkeys(names) if not self.is_fixed(name)]

    def missing(self, given: Collection[str]) -> list[str]:
        roots = {name.partition(".")[0] for name in (*given, *self.fixed)}
        return [name for name in self.required if name not in roots]

    def admit(self, target: str, asked: Params) -> Params:
        """A trainer's parameters, less those that only repeat a default. Raises `SettingsError` for a refused one."""
        for name, value in asked.items():
            self._check(target, name, value)
            root, dot, _ = name.partition(".")
            if dot and asked.get(root, NAMESPACE) != NAMESPACE:
                raise SettingsError(f"{name} is an attribute of {root}, and {root} is not a namespace.")
            if not (value == NAMESPACE and not dot) and not (dot and isinstance(value, dict) and UNSENT in value):
                unpack(name, value)
        if missing := self.missing(asked):
            raise SettingsError(
                f"{target!r} needs the argument {', '.join(missing)}. Pass it with params= on the trainer, or start "
                f"the server with --arg {missing[0]}=VALUE."
            )
        return self.without_defaults(asked)

    def _check(self, target: str, name: str, value: Any) -> None:
        if not self.has(name):
            takes = f"It takes {', '.join(self.takes)}." if self.takes else "It is not a function with arguments."
            raise SettingsError(f"{target!r} has no argument {name!r:.80}, which --param could open. {takes}")
        if self.is_fixed(name):
            raise SettingsError(
                f"The server fixes {name} of {target!r} with --arg. To let trainers set it, start the server with "
                f"--param {name} instead."
            )
        holds_one = value == NAMESPACE and any(one.startswith(f"{name}.") for one in self.opened)
        if not (self.opens_all or holds_one or {name, name.partition(".")[0]} & {*self.opened}):
            raise SettingsError(
                f"Trainers cannot set {name} of {target!r}. To let them, start the server with --param {name}. "
                f"Open now: {', '.join(self.open) or 'none'}."
            )

    def without_defaults(self, params: Params) -> Params:
        return {
            name: one for name, one in params.items() if name not in self.defaults or not same(one, self.defaults[name])
        }

    def decisive(self, params: Params) -> Params:
        """Two calls that agree in these give the same result."""
        return {name: one for name, one in params.items() if "." not in name or self.read is None or name in self.read}

    def digest_of(self, params: Params) -> str:
        text = to_text(self.without_defaults(self.decisive(params)), limit=None)
        return text and hashlib.sha256(text.encode()).hexdigest()
