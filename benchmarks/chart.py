"""A bar chart of ratios, as SVG."""

from html import escape

_LABELS, _BARS, _ROW = 330, 380, 24


def ratios(bars: dict[str, float]) -> str:
    scale = _BARS / max(1, *bars.values())
    width, height = _LABELS + _BARS + 60, _ROW * (len(bars) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for row, (name, ratio) in enumerate(bars.items()):
        y, bar = _ROW * row + 10, scale * ratio
        colour = "#3b7dd8" if bar >= scale else "#e08a2e"
        label = escape(name)
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{bar:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{_LABELS + max(bar, scale) + 8:.0f}" y="{y + 13}">{ratio:.2f}×</text>',
        ]
    parts += [
        f'<path d="M{_LABELS + scale:.0f} 4V{height - 34}" stroke="#555" stroke-dasharray="3"/>',
        f'<text x="{_LABELS}" y="{height - 14}" fill="#555">'
        "Dashed: level with llama.cpp, or with ik_llama.cpp.</text></svg>\n",
    ]
    return "\n".join(parts)
