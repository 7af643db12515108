"""The server's pool, whose workers are Ray actors. Three kinds of process take part:

- The server runs `pool` (start here) and `driver_process`, and never imports Ray.
- The driver, which is Ray's word for the process that creates actors and calls them, is a child of the server. It runs
  `driver`, `cluster`, `worker_set` and `worker_handle`.
- Each worker, on any node, runs `actor`.

`protocol` has the messages between them.
"""
