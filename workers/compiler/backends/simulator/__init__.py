"""The simulator backend's stages: the GPU kernels become a CPU library that checks their memory accesses.

`lowering.py` replaces the GPU's own ops by calls, `image.py` makes a coroutine of each kernel, and `checks.py` guards
its accesses. `primitives.py` defines the matrix instructions and the asynchronous copies, with the help of
`fragments.py`. `runtime/` holds the scheduler and the checks that the library runs.
"""

from workers.compiler.backends.amend import amend
from workers.compiler.backends.gpu import GPU_STAGES
from workers.compiler.backends.simulator.image import link_library, simulator_image, simulator_object
from workers.compiler.backends.simulator.lowering import to_simulator
from workers.compiler.stages import Codegen, Stage

_LOWERING = (
    *GPU_STAGES,
    Stage("lowlevel", to_simulator, lambda _, options: options.enable_ftz),
    # If LLVM were told that the hardware flushes subnormals, it would remove the code that flushes in its place.
    Stage("amend", lambda lowered: amend(lowered, enable_ftz=False)),
)
CODEGEN = Codegen(
    for_program=(*_LOWERING, Stage("device", simulator_image, lambda _, options: options.host_triple, suffix="ll")),
    for_kernel=(*_LOWERING, Stage("device", simulator_object, lambda _, options: options.host_triple, suffix="ll")),
    link=lambda objects, _, options: {"sim": link_library(objects, options.host_triple)},
)
