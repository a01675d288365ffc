"""The ratios as an SVG bar chart."""

from xml.sax.saxutils import escape

LEFT, WIDTH, ROW = 300, 420, 24


def chart(figures):
    """A bar is a median, its line the range, and the dashed mark the target."""
    scale = WIDTH / max(max(*figure.values, figure.target) for figure in figures)
    shapes = []
    for number, figure in enumerate(figures):
        y = 44 + number * ROW
        low, high, median, target = (
            round(LEFT + value * scale)
            for value in (min(figure.values), max(figure.values), figure.median, figure.target)
        )
        colour = "#4c8c6b" if figure.median <= figure.target else "#c8553d"
        shapes += [
            f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">'
            f"{escape(figure.name.replace('`', ''))}</text>",
            f'<rect x="{LEFT}" y="{y - 8}" width="{median - LEFT}" height="16" fill="{colour}"/>',
            f'<path d="M{low} {y}H{high}" stroke="#222"/>',
            f'<path d="M{target} {y - 12}v24" stroke="#222" stroke-dasharray="2"/>',
            f'<text x="{max(high, target) + 6}" y="{y + 4}">{figure.median:.2f}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 50}" '
            f'height="{44 + len(figures) * ROW}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            '<text x="8" y="20" font-weight="bold">Time over that of s5cmd or cp: median, range '
            "and dashed target. Shorter is better.</text>",
            *shapes,
            "</svg>\n",
        ]
    )
