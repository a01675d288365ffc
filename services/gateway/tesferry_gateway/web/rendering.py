"""Templates into responses. Every value is escaped, and the browser may load only our files."""

import shlex
from collections.abc import Sequence

import jinja2
from rich.filesize import decimal
from starlette.responses import HTMLResponse, Response

from tesferry import durations
from tesferry.escape_sequences import strip_escape_sequences
from tesferry_gateway.api.views import Document

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NARROWEST_BAR = 0.8


def page(template: str, status: int = 200, /, **values: object) -> Response:
    return HTMLResponse(_TEMPLATES.get_template(template).render(values), status, _HEADERS)


def _bars(timeline: Sequence[Document]) -> list[Document]:
    """Each step with its place on the timeline, in per cent."""
    spans = [
        [durations.moment(step[key]) for key in ("start_time", "end_time")] for step in timeline
    ]
    first = spans[0][0]
    whole = max((max(end for _, end in spans) - first).total_seconds(), 0.001)
    bars = []
    for step, (start, end) in zip(timeline, spans, strict=True):
        width = max(100 * (end - start).total_seconds() / whole, _NARROWEST_BAR)
        left = min(max(100 * (start - first).total_seconds() / whole, 0), 100 - width)
        bars.append(step | {"left": f"{left:.2f}%", "width": f"{width:.2f}%"})
    return bars


def _words(name: str) -> str:
    return name.replace("_", " ").capitalize()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tesferry_gateway.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(
    bars=_bars,
    plain=strip_escape_sequences,
    words=_words,
    size=decimal,
    until=durations.between,
    shell=shlex.join,
)
