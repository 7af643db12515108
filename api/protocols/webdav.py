"""Adds PROPFIND and MKCOL to `key_value`, which is as much of WebDAV as sccache uses.

Folders are not stored: any name that does not look like one of sccache's files is reported as a folder that exists.
"""

import re
from email.utils import formatdate
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from api.protocols import key_value
from api.protocols.names import Name
from cache.namespaces import Namespace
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


def router(namespace: Namespace, observer: Observer) -> APIRouter:
    routes = key_value.router(namespace, observer)

    @routes.api_route(key_value.ANY_NAME, methods=["PROPFIND"])
    def describe(name: Name, request: Request) -> Response:
        kind = _FOLDER_KIND
        if re.fullmatch(_FILE, name):
            if not (blob := namespace.get(name)):
                raise key_value.miss(namespace)
            kind = _FILE_KIND.format(blob.size)
        text = _PROPERTIES.format(href=quote(request.scope["path"]), modified=formatdate(usegmt=True), kind=kind)
        return Response(text, 207, media_type="application/xml")

    @routes.api_route(key_value.ANY_NAME, methods=["MKCOL"])
    async def make_folder(name: Name) -> Response:
        return Response(status_code=201)

    return routes
