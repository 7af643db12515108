"""The cache protocols of other tools, so that one server is the remote cache for all of them.

Each tool has a namespace in the cache, which is also the first part of its paths. Start at `key_value`, which is all
that ccache, Triton, JAX and Inductor need. `webdav` extends it for sccache, and `bazel` stands by itself.
`bazel_cache` has the rules that `bazel` shares with `api.grpc_cache`, and `reapi.proto` has their messages.
"""
