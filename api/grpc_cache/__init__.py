"""The cache half of Bazel's Remote Execution API, over gRPC, on the same port as HTTP.

    port_sharing -> relay -> a private Unix socket -> grpcio -> server -> action_cache, cas, bytestream

`gateway` ties the first half together, and `server` has the table of methods. What is stored, and what is a hit, is
decided by `api.protocols.bazel_cache`, as it is for HTTP.
"""
