"""Sources with one `gpu.func`, for tests of what a user's own kernel may do."""


def user_kernel(body, threads=64, blocks=1, element="i32", shared=64):
    """`body` has the buffers %x and %y, the `%shared` array, its thread %t, its block %b and the indices %c0 to %c64.

    In it, X is the type of %x and %y, S that of %shared, and T their element. Written buffers come back.
    """
    buffer, workgroup = f"memref<?x{element}>", f"memref<{shared}x{element}, #gpu.address_space<workgroup>>"
    for letter, type_ in {"X": buffer, "S": workgroup, "T": element}.items():
        body = body.replace(f" {letter}", f" {type_}").replace(f"({letter},", f"({type_},")
    indices = "\n".join(f"%c{each} = arith.constant {each} : index" for each in range(65))
    return f"""module attributes {{gpu.container_module}} {{
      gpu.module @kernels {{
        gpu.func @k(%x: {buffer}, %y: {buffer}) workgroup(%shared: {workgroup}) kernel {{
          {indices}
          %t = gpu.thread_id x
          %b = gpu.block_id x
          {body}
          gpu.return
        }}
      }}
      func.func @main(%x: {buffer}, %y: {buffer}) {{
        %one = arith.constant 1 : index
        %threads = arith.constant {threads} : index
        %blocks = arith.constant {blocks} : index
        gpu.launch_func @kernels::@k blocks in (%blocks, %one, %one) threads in (%threads, %one, %one)
            args(%x : {buffer}, %y : {buffer})
        return
      }}
    }}"""
