import re

import llvmlite.binding as llvm
import pytest

from workers.spec.occupancy import estimate_occupancy
from workers.spec.targets import TARGETS


# The blocks that cudaOccMaxActiveBlocksPerMultiprocessor of CUDA 12.9 gives.
@pytest.mark.parametrize(
    ("target", "block_size", "registers", "shared_memory", "blocks", "limit"),
    [
        ("sm_80", 256, 32, 0, 8, "warps"),
        ("sm_80", 256, 33, 0, 6, "registers"),
        ("sm_80", 32, 8, 0, 32, "blocks"),
        ("sm_80", 256, 8, 49152, 3, "shared memory"),
        ("sm_75", 1024, 64, 0, 1, "warps"),
        ("sm_86", 96, 129, 0, 4, "registers"),
        ("sm_90a", 96, 8, 9000, 21, "warps"),
        ("sm_120f", 32, 8, 9000, 10, "shared memory"),
        ("sm_52", 1024, 72, 0, 0, "registers"),
    ],
)
def test_nvidia_agrees_with_its_own_calculator(target, block_size, registers, shared_memory, blocks, limit):
    found = estimate_occupancy(TARGETS[target], block_size, registers, shared_memory)
    assert (found.warps, found.limit) == (blocks * block_size // 32, limit)


def test_every_cubin_target_has_an_estimate():
    cubins = [target for target in TARGETS.values() if target.kind == "cubin"]
    assert {estimate_occupancy(target, 256, 16, 0).share for target in cubins} == {1}


@pytest.mark.parametrize(
    "target", [target for target in TARGETS.values() if target.kind == "hsaco"], ids=lambda target: target.name
)
def test_amd_agrees_with_llvm(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(target.name, codemodel="small")
    machine.set_asm_verbosity(True)
    for registers, shared_memory in ((20, 4), (65, 4), (130, 4), (20, 20_000)):
        kernel = f"""
            @memory = internal addrspace(3) global [{shared_memory} x i8] undef
            define amdgpu_kernel void @k() "amdgpu-flat-work-group-size"="256,256" {{
              call void asm sideeffect "", "~{{v{registers - 1}}}"()
              store volatile i8 1, ptr addrspace(3) @memory
              ret void
            }}"""
        module = llvm.parse_assembly(f'target triple = "amdgcn-amd-amdhsa"{kernel}')
        waves = 4 * int(re.search(r"Occupancy: (\d+)", machine.emit_assembly(module))[1])
        # LLVM counts waves that would not make up a whole block.
        whole = waves - waves % (256 // target.device.warp_size)
        assert estimate_occupancy(target, 256, registers, shared_memory).warps == whole
