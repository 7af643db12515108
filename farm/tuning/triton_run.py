"""How a candidate in Triton is run: on tensors of the shapes in the manifest's `signature`, over its `grid`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.errors import ArgumentError
from farm.measuring.stopwatch import seconds_on_gpu
from farm.runtime.device_kernel import DeviceKernel
from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.devices.gpu import gpu_for
from farm.runtime.dtypes import Array
from farm.runtime.program import Program
from farm.tuning.inputs import Inputs, argument_sets
from farm.tuning.runs import finite_share


class TritonRun:
    """Nothing says which tensors a kernel writes, so all start out with values, and all count as its results."""

    def __init__(self, default: Program, inputs: Inputs) -> None:
        examples = default.metadata["options"]["language"]["examples"]
        parameters = [each for each in default.metadata["device_functions"][0]["parameters"] if not each["is_hidden"]]
        if lacking := [each["name"] for each in parameters if each["name"] not in examples and each["value"] != "None"]:
            forms = 'a number needs its value, and a tensor its shape, as in "*fp16[M, K]"'
            raise ArgumentError(f"the `signature` says too little of {', '.join(lacking)} to run the kernel: {forms}")
        self._gpu = gpu_for(default.metadata["kind"]) if not default.emulated else None
        self._scalars = {each["name"]: examples.get(each["name"]) for each in parameters}
        tensors = [each | {"shape": examples[each["name"]]} for each in parameters if each["is_pointer"]]
        self._names, best = [each["name"] for each in tensors], -1.0
        # Results that are all NaN would agree with any candidate's, so the tensors with the fewest of those are kept.
        for arrays in argument_sets(inputs, {"signature": {"arguments": tensors}}):
            for array, tensor in zip(arrays, tensors, strict=True):
                if list(array.shape) != tensor["shape"]:
                    raise ArgumentError(f"{tensor['name']} has the shape {tensor['shape']} in the `signature`")
            results = self._launch(default, arrays)
            if (share := finite_share(results)) > best:
                self._arrays, self.expected, best = arrays, results, share
            if share == 1:
                break
        self._on_device = [DeviceArray.copy_of(self._gpu, each) for each in self._arrays] if self._gpu else []

    def results(self, program: Program) -> Sequence[Array]:
        return self._launch(program, self._arrays)

    def sample(self, program: Program) -> list[float]:
        kernel = program
        assert self._gpu and isinstance(kernel, DeviceKernel)
        arguments = self._arguments(self._on_device)
        size = kernel.scratch_bytes(None, *arguments)
        scratch = DeviceArray.copy_of(self._gpu, np.zeros(size, np.uint8)) if size else None
        return [seconds_on_gpu(self._gpu, lambda on: kernel.launch(None, None, *arguments, stream=on, scratch=scratch))]

    def _launch(self, kernel: Program, arrays: Sequence[Array]) -> list[Array]:
        assert isinstance(kernel, DeviceKernel)
        copies = [np.array(each, order="C") for each in arrays]
        kernel.launch(None, None, *self._arguments(copies))
        return copies

    def _arguments(self, tensors: Sequence[Any]) -> list[Any]:
        return list((self._scalars | dict(zip(self._names, tensors, strict=True))).values())
