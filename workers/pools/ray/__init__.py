"""Compile processes under Ray. `pool` and `driver_process` run in the server, `actor` on nodes, the rest between."""
