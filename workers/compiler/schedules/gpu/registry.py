"""The GPU schedules, in order of preference. To add one, write its file and list it here."""

from typing import Any

from workers.compiler.schedules.gpu import (
    forall,
    map,
    matmul,
    matrix_matmul,
    reduction,
    routine,
    transpose,
    user_kernel,
)
from workers.compiler.schedules.gpu.attention.schedule import FlashAttention
from workers.compiler.schedules.gpu.fused_rows.schedule import FusedRowGroups
from workers.compiler.schedules.gpu.schedule import GpuSchedule
from workers.compiler.schedules.gpu.warpgroups.attention import WarpgroupAttention
from workers.compiler.schedules.gpu.warpgroups.matmul import WarpgroupMatmul
from workers.compiler.schedules.schedule import Registry

SCHEDULES = Registry[GpuSchedule[Any]](
    transpose.TiledTranspose,
    map.VectorMap,
    WarpgroupMatmul,
    matrix_matmul.MatrixMatmul,
    matmul.TiledMatmul,
    reduction.RowGroups,
    FusedRowGroups,
    reduction.ColumnGroups,
    WarpgroupAttention,
    FlashAttention,
    routine.GroupRoutine,
    forall.ThreadPerIteration,
    user_kernel.AsWritten,
)
