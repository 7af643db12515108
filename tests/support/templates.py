"""Kernel templates that look at their operands' shapes themselves, as TensorFlow's do."""

SHAPE, ANY = "tensor<?xindex>", "tensor<*xelem_type>"
OUT = "tensor<*xoutput_type>"


def tensor(rank, element="elem_type"):
    return f"tensor<{'?x' * rank}{element}>"


def template(elements, *lines):
    """A template with the arguments %x0, %x1…, their shapes %s0… and element counts %n0…. `lines` define %y."""
    arguments = ", ".join(f"%x{at}: tensor<*x{element}>" for at, element in enumerate(elements))
    head = [f"%s{at} = shape.shape_of %x{at} : tensor<*x{element}> -> {SHAPE}" for at, element in enumerate(elements)]
    head += [f"%n{at} = shape.num_elements %s{at} : {SHAPE} -> index" for at in range(len(elements))]
    body = "\n".join([*head, *lines, f"return %y : {OUT}"])
    return (
        f"func.func @Mine_platform_elem_type_output_type({arguments}) -> {OUT} attributes {{tf_entry}} {{\n{body}\n}}\n"
    )


def reshape(name, value, shape, types, op="tensor.reshape"):
    return f'{name} = "{op}"({value}, {shape}) : ({types[0]}, {types[1]}) -> {types[2]}'


def flattening(*lines, op="tensor.reshape"):
    """A template that flattens its operand to %v, runs `lines` to get %w, and gives that the operand's shape."""
    return template(
        ["elem_type"],
        "%length = tensor.from_elements %n0 : tensor<1xindex>",
        reshape("%v", "%x0", "%length", (ANY, "tensor<1xindex>", tensor(1)), op),
        *lines,
        reshape("%y", "%w", "%s0", (tensor(1, "output_type"), SHAPE, OUT), op),
    )


def broadcasting(name, attributes=""):
    """A body for `dispatching`: one CHLO op."""

    def body(types, rank):
        operands = ", ".join(f"%v{at}" for at in range(len(types)))
        result = tensor(rank, "output_type")
        return [f'%w = "chlo.broadcast_{name}"({operands}) {{{attributes}}} : ({", ".join(types)}) -> {result}']

    return body


def dispatching(body, elements=("elem_type",) * 2, most=3, op="tensor.reshape", dialect="mhlo", instead=()):
    """A template with cases for one element on either side, for equal shapes and for each merged rank up to `most`.

    `body` makes %w from %v0, %v1…, given their types and the highest rank. `instead` overrides it for some cases.
    """
    places = range(len(elements))
    shapes, shape_types = ", ".join(f"%s{at}" for at in places), ", ".join([SHAPE] * len(elements))

    def case(name, sizes, *lines):
        """The lines of one case. `sizes` has each operand's new shape, and its rank."""
        types = [tensor(rank, element) for (_, rank), element in zip(sizes, elements, strict=True)]
        views = [
            reshape(f"%v{at}", f"%x{at}", shape, (f"tensor<*x{elements[at]}>", f"tensor<{rank}xindex>", types[at]), op)
            for at, (shape, rank) in enumerate(sizes)
        ]
        rank = max(rank for _, rank in sizes)
        cast = f"%out = tensor.cast %w : {tensor(rank, 'output_type')} to {OUT}"
        return [*lines, *views, *dict(instead).get(name, body)(types, rank), cast, f"scf.yield %out : {OUT}"]

    def either(name, then, otherwise):
        return [
            f"%{name} = scf.if %is_{name} -> {OUT} {{",
            *then,
            "} else {",
            *otherwise,
            "}",
            f"scf.yield %{name} : {OUT}",
        ]

    def merged(rank):
        wide = f"tensor<{rank}xindex>"
        lines = [f"%ones = shape.const_shape {[1] * rank} : {wide}"]
        for at in places:
            lines.append(f"%wide{at} = shape.broadcast %least#{at}, %ones : {SHAPE}, {wide} -> {SHAPE}")
            lines.append(f"%to{at} = tensor.cast %wide{at} : {SHAPE} to {wide}")
        own = case(rank, [(f"%to{at}", rank) for at in places], *lines)
        test = [
            f"%k{rank} = arith.constant {rank} : index",
            f"%is_r{rank} = arith.cmpi ule, %top{places[-1]}, %k{rank} : index",
        ]
        if rank == most:
            return [*test, f'cf.assert %is_r{rank}, "more than {most} dimensions, 100% sure"', *own]
        return [*test, *either(f"r{rank}", own, merged(rank + 1))]

    lines = [f"%least:{len(elements)} = {dialect}.minimum_broadcast_shapes {shapes} : {shape_types} -> {shape_types}"]
    lines.append(f"%top0 = shape.rank %least#0 : {SHAPE} -> index")
    for at in places[1:]:
        lines.append(f"%rank{at} = shape.rank %least#{at} : {SHAPE} -> index")
        lines.append(f"%above{at} = arith.cmpi sgt, %top{at - 1}, %rank{at} : index")
        lines.append(f"%top{at} = arith.select %above{at}, %top{at - 1}, %rank{at} : index")
    flat = [
        f"%common = shape.any {shapes} : {shape_types} -> {SHAPE}",
        f"%count = shape.num_elements %common : {SHAPE} -> index",
        "%length = tensor.from_elements %count : tensor<1xindex>",
    ]
    lines = either("equal", case("equal", [("%length", 1)] * len(elements), *flat), [*lines, *merged(1)])
    lines = [
        f"%eq1 = shape.shape_eq %s0, %s1 : {SHAPE}, {SHAPE}",
        f"%eq2 = shape.shape_eq %s0, %s{places[-1]} : {SHAPE}, {SHAPE}",
        "%is_equal = arith.andi %eq1, %eq2 : i1",
        *lines,
    ]
    outermost = "equal"
    for at, outermost in ((1, "right"), (0, "left")) if len(elements) == 2 else ():
        sizes = [("%none", 0) if each == at else ("%length", 1) for each in places]
        single = case(outermost, sizes, f"%length = tensor.from_elements %n{1 - at} : tensor<1xindex>")
        lines = [f"%is_{outermost} = arith.cmpi eq, %n{at}, %one : index", *either(outermost, single, lines)]
    return template(
        elements,
        "%one = arith.constant 1 : index",
        "%none = arith.constant dense<> : tensor<0xindex>",
        *lines[:-1],
        f"%whole = shape.broadcast {shapes} : {shape_types} -> {SHAPE}",
        reshape("%y", f"%{outermost}", "%whole", (OUT, SHAPE, OUT), op),
    )
