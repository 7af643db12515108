"""The blob service: what REST, the other tools' protocols and gRPC use to move blobs. Start at `service`."""
