"""The rules of real GPUs, drivers and assemblers that emulation cannot see."""

import io
import re

import pytest
from elftools.elf.elffile import ELFFile

import farm
from workers.compiler.backends.nvidia.cubin import cubin_object, link_cubin
from workers.compiler.backends.nvidia.ptx import Ptx
from workers.linking.containers import fatbin
from workers.spec.targets import TARGETS

KIB = 1024
TEGRAS = (53, 62, 72, 87, 101)


def matmul(size, element="f16"):
    operand, result = f"tensor<{size}x{size}x{element}>", f"tensor<{size}x{size}xf32>"
    return f"""func.func @main(%x: {operand}, %y: {operand}) -> {result} {{
      %z = stablehlo.dot_general %x, %y, contracting_dims = [1] x [1] : ({operand}, {operand}) -> {result}
      return %z : {result}
    }}"""


def test_every_gpu_that_runs_a_targets_code_has_its_shared_memory():
    plain = {name: int(match[1]) for name in TARGETS if (match := re.fullmatch(r"(?:sm|compute)_(\d+)", name))}
    for name, version in plain.items():
        gpus = {each for each in plain.values() if each >= version}
        if name.startswith("sm_"):
            gpus = {version} if version in TEGRAS else {each for each in gpus if each // 10 == version // 10}
        device = TARGETS[name].device
        allowed = min(device.max_dynamic_shared_memory, device.portable_shared_memory or 2**30)
        assert allowed == min(TARGETS[f"sm_{each}"].device.max_dynamic_shared_memory for each in gpus), name


def test_code_for_an_a100_fits_on_later_gpus_unless_the_device_is_described():
    def asked(**device):
        (function,) = farm.compile(matmul(4096), "compute_80", device=device).metadata["device_functions"]
        return function["dynamic_shared_memory"]

    assert 48 * KIB < asked() <= 99 * KIB < asked(shared_memory_per_block=163 * KIB)


def test_a_kernel_with_wgmma_counts_the_shared_memory_that_hopper_reserves():
    """The kernel is assembled both as a whole program, and as a part of a model."""
    text = farm.compile(matmul(1024), "compute_90a").device_binary.decode()
    assert "wgmma" in text
    linked = link_cubin([cubin_object(Ptx(text, ()), "sm_90a").artifacts["object"]], "sm_90a")
    for cubin in (farm.compile(matmul(1024), "sm_90").device_binary, linked):
        assert ELFFile(io.BytesIO(cubin)).get_section_by_name(".nv.shared.farm_main_kernel_0")["sh_size"] == KIB
    assert fatbin({"sm_90": linked}).data == fatbin({"sm_90a": linked}).data


@pytest.mark.parametrize(("target", "size"), [("compute_80", 64), ("compute_90a", 1024)])
def test_llvm_is_told_that_a_warp_runs_each_aligned_instruction_together(target, size, capsys):
    farm.compile(matmul(size), target, print_llvmir=True)
    code = capsys.readouterr().err
    groups = {number for number, words in re.findall(r"attributes (#\d+) = (.*)", code) if "convergent" in words}
    calls = [line for line in code.splitlines() if re.search(r" call .*(nvvm\.mma\.|asm .*\.aligned)", line)]
    assert calls and {line.split()[-1] for line in calls} <= groups


@pytest.mark.parametrize(("element", "restarts"), [("f8E4M3FN", True), ("f16", False)])
def test_on_ada_each_slab_of_8_bit_floats_is_summed_from_zero(element, restarts):
    text = farm.compile(matmul(768, element), "compute_89").device_binary.decode()
    addends = re.findall(r"mma\.sync\S*\s+{.*?},\s+{.*?},\s+{.*?},\s+{(.*?)}", text)
    # An instruction that starts from zero names one register for all four of its sums.
    assert addends and any(len(set(each.split(", "))) == 1 for each in addends) == restarts
