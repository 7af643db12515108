"""Renders a template as a whole page or, for a page that is already open, as the regions of it that have changed.

A template wraps each part that can change in `{% call region(NAME) %}`, which gets a digest of its HTML as its version.
`static/updates.js` requests the page's own URL again, lists its versions in the Farm-Regions header, and gets JSON with
the regions that differ. If the set of regions has changed, it gets the whole page.

Pages poll, since a stream would hold one of a browser's six connections for each tab, and would outlive a revoked
token.
"""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup

from api.dashboard import formatting
from api.dashboard.charts import PERIODS

STATIC = Path(__file__).with_name("static")
_REGIONS_HEADER = "farm-regions"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# A page waits this many times as long as its last update took, so that a costly page or a busy server is polled less.
_WAIT_FACTOR = 60
_SHORTEST_WAIT, _LONGEST_WAIT = 2.5, 5


def _version_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def link(path: str, **parameters: object) -> str:
    """Return a URL with those of the query parameters that are not empty."""
    return f"{path}?{urlencode({name: value for name, value in parameters.items() if value})}".rstrip("?")


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= formatting.FILTERS
templates.globals |= {
    "link": link,
    "SIGNS": formatting.SIGNS,
    "periods": PERIODS,
    "static": {path.name: f"/static/{path.name}?{_version_of(path.read_bytes())}" for path in STATIC.iterdir()},
}


def render(request: Request, template: str, *, is_live: bool = False, status: int = 200, **values: Any) -> Response:
    """Answer with a page, or with an update if the request asks for one. Only a page that `is_live` asks.

    A page that has stopped being live gets itself whole as its last update. An error is always a plain page.
    """
    regions: dict[str, tuple[str, Markup]] = {}

    def region(name: str, classes: str = "", *, caller: Callable[[], str]) -> Markup:
        """Wrap and record a region. Jinja passes the body of the `call` block as `caller`."""
        version = _version_of((contents := caller()).encode())
        element = Markup('<div class="{}" data-region="{}" data-version="{}">{}</div>')
        regions[name] = version, element.format(classes, name, version, contents)
        return regions[name][1]

    visitor = request.scope.get("visitor")
    page = templates.get_template(template).render(values, visitor=visitor, is_live=is_live, region=region)
    if (listed := request.headers.get(_REGIONS_HEADER)) is None or status != 200:
        return HTMLResponse(page, status, HEADERS)
    # The header is the word `held`, and then NAME=VERSION for each region.
    versions = dict(each.split("=", 1) for each in listed.split() if "=" in each)
    cost = time.perf_counter() - visitor.started if visitor else 0
    update: dict[str, Any] = {"wait": min(max(cost * _WAIT_FACTOR, _SHORTEST_WAIT), _LONGEST_WAIT)}
    if is_live and versions.keys() == regions.keys():
        update["regions"] = [element for name, (version, element) in regions.items() if versions[name] != version]
    else:
        update["page"] = page
    return JSONResponse(update, headers=HEADERS)
