"""Adds PROPFIND and MKCOL to `key_value`, which is as much of WebDAV as sccache uses.

Folders are not stored: any name that does not look like one of sccache's files is reported as a folder that exists.
"""

import re
from email.utils import formatdate
from urllib.parse import quote

from starlette.responses import Response

from api.protocols import key_value
from api.protocols.names import name_in
from api.rest.blob_transfer import BlobTransfers, empty_reply
from api.rest.exchanges import Exchange, Reply, Route
from farm.coordination.observer import Observer

_FILE = r"(.*/)?([0-9a-f]{64}|\.sccache_check)"
# Without `getlastmodified`, sccache stores nothing and says nothing.
_PROPERTIES = """<?xml version="1.0" encoding="utf-8"?>
<D:multistatus xmlns:D="DAV:"><D:response><D:href>{href}</D:href><D:propstat><D:prop>
<D:getlastmodified>{modified}</D:getlastmodified>{kind}
</D:prop><D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>
"""
_FOLDER_KIND = "<D:resourcetype><D:collection/></D:resourcetype>"
_FILE_KIND = "<D:resourcetype/><D:getcontentlength>{}</D:getcontentlength>"


def route(namespace: str, transfers: BlobTransfers, observer: Observer) -> Route:
    async def describe(exchange: Exchange) -> Reply:
        kind = _FOLDER_KIND
        if re.fullmatch(_FILE, name := name_in(exchange.path)):
            if not (blob := await transfers.find(namespace, name)):
                return key_value.miss(namespace)
            kind = _FILE_KIND.format(blob.size)
        text = _PROPERTIES.format(href=quote(exchange.path), modified=formatdate(usegmt=True), kind=kind)
        return Reply.of(Response(text, 207, media_type="application/xml"))

    async def make_folder(exchange: Exchange) -> Reply:
        name_in(exchange.path)
        return empty_reply(201)

    pattern, handlers = key_value.route(namespace, transfers, observer)
    return Route(pattern, {**handlers, "PROPFIND": describe, "MKCOL": make_folder})
