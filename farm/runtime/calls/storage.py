"""Decides where a call's arguments, results and temporaries lie: in the caller's tensors, or in new allocations."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farm.errors import ArgumentError
from farm.runtime.calls.call import Operand
from farm.runtime.calls.workspace import Workspace, whole_blocks
from farm.runtime.devices.device import Device, Tensor
from farm.runtime.devices.device_array import DeviceArray


class Storage:
    """The memory of one call.

    A result's destination is its `out` tensor, or the argument that is donated to it. Kernels write straight into the
    destination where that is safe. Otherwise they write elsewhere, and the result is copied there at the end.
    """

    def __init__(
        self,
        device: Device,
        arguments: Sequence[Operand],
        outputs: Sequence[Operand | None],
        donors: Mapping[int, int],
        donates: bool,
    ) -> None:
        """`donors` maps a result to the argument that the program can update in place, if the caller `donates`."""
        self._device = device
        self._arguments = arguments
        self._outputs = {number: output for number, output in enumerate(outputs) if output}
        for (first, one), (second, other) in itertools.combinations(self._outputs.items(), 2):
            if _overlap(one.tensor, other.tensor):
                raise ArgumentError(f"`out` {first} and {second} share memory")
        self._destinations = dict(self._outputs)
        for result, argument in donors.items() if donates else ():
            donated = arguments[argument]
            is_unclaimed = not any(_overlap(donated.tensor, each.tensor) for each in self._destinations.values())
            if result not in self._destinations and donated.is_writable and is_unclaimed:
                self._destinations[result] = donated
        # These are the addresses of the destinations that kernels write straight into.
        self._direct = {
            result: address
            for result, destination in self._destinations.items()
            if (address := device.adopt(destination.tensor))
            and self._is_safe_to_write(destination.tensor, donors.get(result))
        }
        self._workspace: Workspace | None = None
        self.largest_allocation = 0

    def _is_safe_to_write(self, destination: Tensor, donor: int | None) -> bool:
        """Return whether a destination overlaps no argument, unless it is exactly the one that is donated to it."""

        def is_donor(number: int, tensor: Tensor) -> bool:
            adopt = self._device.adopt
            return number == donor and (adopt(tensor), tensor.nbytes) == (adopt(destination), destination.nbytes)

        tensors = enumerate(argument.tensor for argument in self._arguments)
        return all(not _overlap(destination, tensor) or is_donor(number, tensor) for number, tensor in tensors)

    def use_workspace(self, workspace: Tensor, needed: int | None, is_captured: bool) -> None:
        """Take temporaries from the caller's tensor. `needed` is their size, or None if that depends on the call.

        A call that is being captured in a graph cannot allocate, so it needs room for its copies too.
        """
        if workspace.nbytes < (needed or 0):
            raise ArgumentError(f"the workspace has {workspace.nbytes:,} bytes, and the kernel needs {needed:,}")
        if (address := self._device.adopt(workspace) if workspace.size else 0) is None:
            raise ArgumentError("the workspace must be on the kernel's device, contiguous and aligned to 16 bytes")
        if any(_overlap(workspace, each.tensor) for each in (*self._arguments, *self._outputs.values())):
            raise ArgumentError("the workspace shares memory with an argument or with `out`")
        self._workspace = Workspace(address, workspace.nbytes, needed or 0)
        if is_captured and needed is not None and workspace.nbytes < (needed := needed + self._bytes_to_copy()):
            raise ArgumentError(
                f"the workspace has {workspace.nbytes:,} bytes, and this call needs {needed:,} to be captured: "
                "some of its tensors overlap, are on the host or are not aligned to 16 bytes, and must be copied"
            )

    def _bytes_to_copy(self) -> int:
        copied = [each.tensor for each in self._arguments if self._device.adopt(each.tensor) is None]
        copied += [
            destination.tensor for number, destination in self._destinations.items() if number not in self._direct
        ]
        return sum(whole_blocks(tensor.nbytes) for tensor in copied)

    def allocate(self, size: int) -> int:
        """Return the address for a temporary."""
        self.largest_allocation = max(self.largest_allocation, size)
        if not self._workspace or (address := self._workspace.allocate(size)) is None:
            return self._device.allocate(size)
        self._device.add_buffer(address, size)
        return address

    def free(self, address: int) -> None:
        (self._workspace if self._workspace and address in self._workspace else self._device).free(address)

    def for_argument(self, tensor: Tensor) -> int:
        """Return the address at which kernels read an argument: its own if they can, or else that of a copy."""
        if (address := self._device.adopt(tensor)) is not None:
            return address
        return self._device.upload(tensor, self._room_for_copy(tensor.nbytes))

    def _room_for_copy(self, size: int) -> int | None:
        """Return a place in the workspace for a copy of one of the caller's tensors, or None if there is none."""
        if address := self._workspace.room_for_copy(size) if self._workspace else None:
            self._device.add_buffer(address, size)
        return address

    def for_result(self, number: int, size: int) -> int:
        """Return the address at which kernels write a result."""
        if (output := self._outputs.get(number)) and output.tensor.nbytes != size:
            count = size // output.tensor.dtype.itemsize
            raise ArgumentError(f"`out` {number} has shape {list(output.tensor.shape)}, for {count} elements")
        # A donated argument of another size is passed over. Only a result that will be copied to its destination may
        # lie in the workspace, since any other must outlive that.
        fits_destination = number in self._destinations and self._destinations[number].tensor.nbytes == size
        if fits_destination and (address := self._direct.get(number) or self._room_for_copy(size)):
            return address
        self.largest_allocation = max(self.largest_allocation, size)
        return self._device.allocate(size)

    def check_outputs(self, shapes: Sequence[Sequence[int | None] | None]) -> None:
        """Check the `out` tensors against the results' shapes, in which None stands for what is not known yet."""
        for number, output in self._outputs.items():
            have, want = output.tensor.shape, shapes[number]
            if want is None:
                continue
            pairs = zip(have, want, strict=True)
            if len(have) != len(want) or any(size not in (None, actual) for actual, size in pairs):
                spelled = str(list(want)).replace("None", "?")
                raise ArgumentError(f"`out` {number} has shape {list(have)}, and the result has {spelled}")

    def result(self, number: int, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Operand:
        """Return the result that the program left at this address, after copying it to its destination if need be."""
        destination = self._destinations.get(number)
        if not destination or destination.tensor.size != math.prod(shape):
            return Operand(None, self._device.as_result(address, dtype, shape))
        if address and address != self._direct.get(number):
            self._device.write(destination.tensor, address)
        return destination if destination.tensor.shape == shape else Operand(None, destination.tensor.reshape(shape))


def _overlap(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, DeviceArray) and isinstance(other, DeviceArray):
        return max(one.address, other.address) < min(one.address + one.nbytes, other.address + other.nbytes)
    if isinstance(one, DeviceArray) or isinstance(other, DeviceArray):
        return False
    return bool(np.may_share_memory(one, other) and np.shares_memory(one, other))
