"""Which blobs a Bazel ActionResult names. Only those fields of the Remote Execution API are declared."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from cache.namespaces import Blob

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "int64": _Field.TYPE_INT64}
# Each field's number and type. A list is a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Digest": {"hash": (1, "string"), "size_bytes": (2, "int64")},
    # An OutputFile and a FileNode agree on this field.
    "File": {"digest": (2, "Digest")},
    "Directory": {"files": (1, ["File"])},
    "Tree": {"root": (1, "Directory"), "children": (2, ["Directory"])},
    "OutputDirectory": {"tree_digest": (3, "Digest")},
    "ActionResult": {
        "output_files": (2, ["File"]),
        "output_directories": (3, ["OutputDirectory"]),
        "stdout_digest": (6, "Digest"),
        "stderr_digest": (8, "Digest"),
    },
}


class Malformed(ValueError):
    pass


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="action_results.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            element, label = (
                (kind, _Field.LABEL_OPTIONAL) if isinstance(kind, str) else (kind[0], _Field.LABEL_REPEATED)
            )
            typed = {"type": _SCALARS[element]} if element in _SCALARS else {"type_name": f".{element}"}
            message.field.add(name=field, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


_CLASSES = _message_classes()


def named_by_result(data: bytes) -> tuple[set[Blob], set[Blob]]:
    """Its files with its two output streams, and its trees."""
    result = _parse("ActionResult", data)
    files = [*(file.digest for file in result.output_files), result.stdout_digest, result.stderr_digest]
    return _blobs(files), _blobs([directory.tree_digest for directory in result.output_directories])


def named_by_tree(data: bytes) -> set[Blob]:
    tree = _parse("Tree", data)
    return _blobs([file.digest for directory in (tree.root, *tree.children) for file in directory.files])


def _parse(name: str, data: bytes) -> Any:
    try:
        return _CLASSES[name].FromString(data)
    except DecodeError:
        raise Malformed(f"the body is not a protobuf of Bazel's type {name}") from None


def _blobs(digests: list[Any]) -> set[Blob]:
    """An absent field has no size, and neither has the empty blob, which every cache holds by definition."""
    return {Blob(digest.hash, digest.size_bytes) for digest in digests if digest.size_bytes}
