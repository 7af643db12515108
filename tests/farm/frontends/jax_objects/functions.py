"""JAX functions that several tests compile, and the ways to stage one."""

import jax
from jax import export, lax
from jax.sharding import NamedSharding, PartitionSpec

from tests.support import numbered

jax.config.update("jax_platforms", "cpu")
X = numbered(4)
VECTOR = "tensor<4xf32>"


def exported(function, *arguments, platforms=None, **keywords):
    return export.export(jax.jit(function), platforms=platforms)(*arguments, **keywords)


def lowered(function, *arguments, platforms=None, **keywords):
    return jax.jit(function).trace(*arguments, **keywords).lower(lowering_platforms=platforms)


def serialized(function, *arguments, **keywords):
    return exported(function, *arguments, **keywords).serialize()


def skips_one(a, unused, b):
    return a - b


def by_platform(x):
    return lax.platform_dependent(x, cpu=lambda x: x + 1, cuda=lambda x: x + 2, default=lambda x: x * 3)


def sharded(mesh):
    spec = PartitionSpec("d")
    double = jax.shard_map(
        lambda x: x + lax.psum(x, "d") + lax.axis_index("d"), mesh=mesh, in_specs=spec, out_specs=spec
    )
    return lambda x: double(lax.with_sharding_constraint(x, NamedSharding(mesh, spec)))
