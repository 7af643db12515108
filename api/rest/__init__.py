"""The HTTP server and its REST routes. A request passes through these modules in order:

    connection_limits -> connection -> middleware (with access) -> app -> routes/

Start at `app`. `request_models` and `json_bodies` read request bodies, `blob_transfer`, `downloads` and `hot_blobs`
move blobs, and `problems` formats errors.
"""
