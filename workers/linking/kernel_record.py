"""The record that a linked kernel exports as `farm_kernel_NAME`, and that farm.c reads.

`farm_interface.py` fills it in, and `python -m scripts.host_interface` copies its layout into the C runtime. Objects
that users have linked depend on that layout, so a new field goes at the end of `KERNEL`, under a new version.

A kernel is written in the lowest version that can describe it. That matters because a deployed program keeps its old
farm.c, which must load what a newer `farm jit` links for it unless that needs a field that it does not know.
"""

from workers.compiler.ir.c_structs import Field, Struct

MAGIC = b"FARMKERN"
FIRST_VERSION = 1
# This version added `dynamic_shared_memory`. An older farm.c refuses it, where it would otherwise launch wrongly.
SHARED_MEMORY_VERSION = 2
# This version added `weight_count` and `weights`.
WEIGHTS_VERSION = 3
LATEST_VERSION = WEIGHTS_VERSION

TENSOR_INFO = Struct(
    "TensorInfo",
    Field("const char *dtype"),
    Field("int64_t element_bytes"),
    Field("int64_t donated_to", "For a donated argument, this is the number of its result. Otherwise it is -1."),
    comment="What the signature says of one argument or result.",
)

VARIANT = Struct(
    "Variant",
    Field("const char *target"),
    Field("int64_t kind"),
    Field("FarmEntry *entry", "This is NULL for a target that is compiled at its first call."),
    Field("const FarmGeometry *geometries"),
    Field("const unsigned char *image"),
    Field("int64_t image_bytes"),
    Field("int64_t image_crc32"),
    Field("int64_t workspace_bytes", "This is -1 if it depends on the call."),
    Field("const char *const *functions", "The names of the device functions end with a NULL."),
    comment="The kernel's code for one target.",
)

WEIGHT_INFO = Struct(
    "WeightInfo",
    Field("const char *name"),
    Field(
        "const char *sha256",
        "This is in hexadecimal, and is also the name of the weight's file. It is NULL in a kernel that was compiled "
        "at a call, which takes the weights of the kernel that was called.",
    ),
    Field("int64_t bytes"),
    Field("const unsigned char *data", "This is NULL unless the object holds the weight itself."),
    comment="One of the kernel's weights.",
)

KERNEL = Struct(
    "FarmKernel",
    Field("int64_t magic"),
    Field("int64_t version"),
    Field("const char *name"),
    Field("int64_t argument_count"),
    Field("int64_t result_count"),
    Field("const TensorInfo *tensors", "The arguments come first, and then the results."),
    Field("int64_t variant_count"),
    Field("const Variant *variants", "The best comes first."),
    Field("const char *recipe", "This is what `farm jit` reads, or NULL if no call can need it."),
    Field("int64_t recipe_bytes"),
    Field(
        "const int64_t *const *dynamic_shared_memory",
        f"Each variant has the bytes for each of its functions here. A record before version {SHARED_MEMORY_VERSION} "
        "ends without this field, and its launches ask for none.",
    ),
    Field("int64_t weight_count", f"A record before version {WEIGHTS_VERSION} ends without this field."),
    Field("const WeightInfo *weights", "They are in the order of FarmRuntime's `weights`."),
)
