"""Globs over the paths of a listing, with the meaning that they have on a disk."""

import re

_VISIBLE = r"(?!\.)"


def split_glob(path: str, wildcards: str) -> tuple[str, str, str]:
    """The folder before the first wildcard, what every match's name begins with, and the pattern below that folder."""
    fixed = re.split(f"[{re.escape(wildcards)}]", path, maxsplit=1)[0]
    cut = fixed.rfind("/") + 1
    return path[:cut], fixed[cut:], path[cut:]


def compile_glob(pattern: str, wildcards: str) -> re.Pattern[str]:
    """`**` spans folders. No wildcard matches a name that begins with a dot."""
    expression = ""
    for part in pattern.split("/"):
        if part == "**":
            expression += f"(?:{_VISIBLE}[^/]+/)*"
        else:
            pieces = re.findall(r"\[!?.[^\]]*\]|\*+|." if "[" in wildcards else r"\*+|.", part, re.DOTALL)
            expression += (
                _VISIBLE * (not part.startswith(".")) + "".join(_piece(one, wildcards) for one in pieces) + "/"
            )
    return re.compile(expression + f"{_VISIBLE}[^/]+" if part == "**" else expression[:-1])


def _piece(piece: str, wildcards: str) -> str:
    if piece.startswith("*"):
        return "[^/]*"
    if piece == "?" and piece in wildcards:
        return "[^/]"
    if len(piece) == 1:
        return re.escape(piece)
    negated = piece[1] == "!" and len(piece) > 3
    spans = re.findall(r"(.)(?:-(.))?", piece[1 + negated : -1], re.DOTALL)
    members = "".join(f"{re.escape(low)}-{re.escape(high or low)}" for low, high in spans if low <= (high or low))
    return f"[^/{members}]" if negated else f"[{members}]" if members else "(?!)"
