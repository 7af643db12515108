"""Every op that is lowered here, by its name in the source."""

from workers.compiler.frontend.ops import (
    contracting,
    control,
    fourier,
    launching,
    movement,
    nests,
    random_bits,
    reducing,
    scattering,
    shape_arithmetic,
    solving,
    sorting,
)
from workers.compiler.frontend.ops.op import Lowering
from workers.compiler.frontend.ops.tensorflow import math as tensorflow_math
from workers.compiler.frontend.ops.tensorflow import shapes as tensorflow_shapes

_HLO = (contracting, control, fourier, movement, random_bits, reducing, scattering, solving, sorting)
LOWERINGS: dict[str, Lowering] = {
    **{
        f"{dialect}.{name}": each
        for module in _HLO
        for name, each in module.LOWERINGS.items()
        for dialect in ("stablehlo", "mhlo")
    },
    **shape_arithmetic.LOWERINGS,
    "scf.if": control.scf_if,
    "gpu.launch_func": launching.launch,
    "linalg.nest": nests.nest,
    "chlo.top_k": sorting.LOWERINGS["top_k"],
    **{
        f"tf.{name}": each for module in (tensorflow_math, tensorflow_shapes) for name, each in module.LOWERINGS.items()
    },
}
