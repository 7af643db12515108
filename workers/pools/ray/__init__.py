"""The server's pool, whose workers are Ray actors. Three kinds of process take part:

- The server runs `pool` (start here) and `driver_process`, and never imports Ray.
- Ray's driver, a child of the server, runs `driver`, `cluster`, `worker_set` and `worker_handle`.
- Each worker, on any node, runs `actor`.

`protocol` has the messages between them.
"""
