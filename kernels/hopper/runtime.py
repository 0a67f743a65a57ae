"""Compiles and launches CUDA kernels, with the NVRTC and the bindings that come with torch."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import driver, nvrtc
from torch import Tensor
from triton.runtime.cache import get_cache_manager

FOLDER = Path(__file__).parent
ROW_BYTES = 128  # of a swizzled row
SHARED_BYTES = 227 * 1024  # that a block may have

TensorMap = Any  # the driver's
PARAMETERS = ctypes.c_void_p * 3


class Axis(NamedTuple):
    """One dimension of a tensor map."""

    size: int
    stride: int  # in bytes
    box: int  # how much of it one copy takes


class Code(NamedTuple):
    """A compiled kernel, whose parameters are two tensor maps and a struct."""

    cubin: bytes
    name: str
    problem: struct.Struct


def build(source: str, name: str, fields: str, constants: Mapping[str, int], wgmma: str) -> Code:
    """Compiles a file of this folder, or finds it in Triton's cache.

    `fields` is the layout of its Problem, in the notation of `struct`.
    """
    problem = struct.Struct(f"{fields}0P")
    text, primitives = ((FOLDER / file).read_bytes() for file in (source, "primitives.cuh"))
    options = ["-arch=sm_90a", "-std=c++17", f"-DKERNEL={name}", f"-DPROBLEM_BYTES={problem.size}"]
    options += [f"-D{key}={int(value)}" for key, value in constants.items()]
    key = repr((text, primitives, wgmma, options, _checked(nvrtc.nvrtcVersion())))
    cache, file = get_cache_manager(sha256(key.encode()).hexdigest()), f"{name}.cubin"
    if path := cache.get_file(file):
        return Code(Path(path).read_bytes(), name, problem)

    headers = [primitives, wgmma.encode()], [b"primitives.cuh", b"wgmma.cuh"]
    [program] = _checked(nvrtc.nvrtcCreateProgram(text, source.encode(), 2, *headers))
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{source} did not compile: {log.decode()}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(bytes(code), file)
    return Code(bytes(code), name, problem)


class Kernel:
    def __init__(self, code: Code, threads: int, device: torch.device) -> None:
        self._code, self._threads, self._device = code, threads, device.index
        [library] = _checked(driver.cuLibraryLoadData(code.cubin, [], [], 0, [], [], 0))
        [kernel] = _checked(driver.cuLibraryGetKernel(library, code.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuKernelSetAttribute(limit, SHARED_BYTES, kernel, device.index))
        self._function = driver.CUfunction(int(kernel))

    def launch(
        self,
        blocks: int,
        maps: tuple[TensorMap, TensorMap],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float],
        chained: bool = True,
        spare_bytes: int = 0,
    ) -> None:
        """Queues it on the current stream. The struct has pointers to `tensors`, then `numbers`."""
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        problem = ctypes.create_string_buffer(self._code.problem.pack(*pointers, *numbers))
        parameters = PARAMETERS(maps[0].getPtr(), maps[1].getPtr(), ctypes.addressof(problem))
        stream = triton.runtime.driver.active.get_current_stream(self._device)
        config = _config(blocks, self._threads, SHARED_BYTES - spare_bytes, stream, chained)
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(parameters), 0))


@lru_cache(maxsize=4096)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int, chained: bool) -> Any:
    chaining = driver.CUlaunchAttribute()
    chaining.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    chaining.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [chaining], int(chained)
    return config


@lru_cache(maxsize=4096)
def tensor_map(start: int, row_bytes: int, *axes: Axis) -> TensorMap:
    """Describes the boxes in which memory is copied to swizzled rows. Axes go outwards.

    What a box holds beyond the end of an axis is zero.
    """
    sizes, strides, boxes = zip(*axes, *[Axis(1, ROW_BYTES, 1)] * (4 - len(axes)), strict=True)
    [encoded] = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            5,
            start,
            [driver.cuuint64_t(size) for size in (row_bytes, *sizes)],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(box) for box in (ROW_BYTES, *boxes)],
            [driver.cuuint32_t(1)] * 5,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return encoded


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values
