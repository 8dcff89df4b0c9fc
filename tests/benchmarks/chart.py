"""The README's chart: a panel of bars for each workload.

An image cannot know the colour of the page around it, so it has no background, and uses only mid-tones that stand
out on white and on black.
"""

from html import escape
from statistics import median

from tests.benchmarks.results import number

_PANELS = {
    "pad": "Padding token lists",
    "large": "9.6 MB image batches",
    "tokenize": "Tokenizing text",
    "jpeg": "Decoding and cropping JPEG",
}
_INK, _OWN, _PEER = "#757d87", "#2f81f7", "#9aa3ad"
_WIDTH, _LABEL, _BAR, _ROW, _HEAD = 440, 182, 188, 22, 34  # Pixels, of one panel.


def _bars(entry):
    """(median, lowest, highest, label, whether batchwire's), from the fastest down."""
    bars = []
    for key, lane in entry["figures"].get("lanes", {}).items():
        if rates := [turn["rate"] for turn in lane["turns"] if not key.endswith(("-equal", "-release"))]:
            bars.append((median(rates), min(rates), max(rates), lane["label"], key.startswith("batchwire")))
    return sorted(bars, reverse=True)


def _panel(title, bars):
    scale = _BAR / max(bar[2] for bar in bars)
    yield f'<text y="18" font-size="14" font-weight="600">{title}<tspan font-weight="400">, batches/s</tspan></text>'
    for row, (middle, low, high, label, own) in enumerate(bars):
        y = _HEAD + row * _ROW
        style = f' fill="{_OWN}" font-weight="600"' if own else ""
        paint = f'fill="{_OWN}"' if own else f'fill="{_PEER}" fill-opacity=".6"'
        yield f'<text x="{_LABEL - 8}" y="{y + 12}" text-anchor="end"{style}>{escape(label)}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{max(middle * scale, 1):.1f}" height="15" rx="2" {paint}/>'
        yield f'<path d="M{_LABEL + low * scale:.1f} {y + 7.5}H{_LABEL + high * scale:.1f}" stroke="{_INK}"/>'
        yield f'<text x="{_LABEL + high * scale + 6:.1f}" y="{y + 12}"{style}>{number(middle)}</text>'


def chart(entries):
    """The SVG, or `None` where no workload has been run."""
    panels = [(title, bars) for name, title in _PANELS.items() if name in entries and (bars := _bars(entries[name]))]
    if not panels:
        return None
    lines, top = [], 0
    for pair in (panels[start : start + 2] for start in range(0, len(panels), 2)):
        for column, panel in enumerate(pair):
            lines += [f'<g transform="translate({8 + column * _WIDTH} {top})">', *_panel(*panel), "</g>"]
        top += _HEAD + _ROW * max(len(bars) for _, bars in pair) + 12
    shown = [entries[name] for name in _PANELS if name in entries]
    note = (
        "A quick run: these figures mean nothing."
        if any(one["options"]["quick"] for one in shown)
        else shown[0]["hardware"]
    )
    lines.append(f'<text x="8" y="{top + 8}" font-size="11">Medians; lines span the turns. {escape(note)}</text>')
    width, height = 2 * _WIDTH, top + 18
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}">'
    )
    return "\n".join([head, "<title>Batches per second of each loader</title>", *lines, "</svg>\n"])
