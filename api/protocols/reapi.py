"""Loads the classes and the constants of `reapi.proto` from the descriptors that protoc made of it.

The Python code that protoc generates would do the same, but only with a protobuf as new as protoc, and in the pool of
descriptors that every package shares. Of an enum at the top level, only the values are loaded.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

(_FILE,) = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_suffix(".binpb").read_bytes()).file
globals().update(message_factory.GetMessages([_FILE], descriptor_pool.DescriptorPool()))
globals().update({value.name: value.number for enum in _FILE.enum_type for value in enum.value})
