"""The ways into the farm. They translate requests into calls of the `farm` package or, to move blobs, of `cache`.

- `cli`: the `farm` and `tf_to_kernel` commands.
- `rest`: the HTTP server's plumbing, and the REST routes.
- `protocols`: the cache protocols of Bazel, ccache, sccache, Triton, JAX and Inductor.
- `dashboard`: the web pages.

`server` assembles the last three for `farm serve`, with `metrics` and `logs`.
"""
