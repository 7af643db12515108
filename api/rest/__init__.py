"""The HTTP server and its REST routes. A request passes through these modules in order:

    connection_limits -> connection -> middleware (with access) -> app -> routes/
                                   \\-> blob_server (with access) -> a route for blobs -> blob_transfer, hot_blobs

Start at `app`. `exchanges` has the requests and replies of the second line. `request_models` and `json_bodies` read
request bodies, and `problems` formats errors.
"""
