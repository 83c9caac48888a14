"""FP8 and NVFP4 matrices in safetensors. One whose shape no format holds is read as the floats that it stands for."""

import math
from dataclasses import replace

import numpy as np

from ...device import RingmillError
from ...device.arrays import E4M3, FLOAT32, FLOATS, Array, ceil_div
from ...device.formats import FP8, NVFP4
from .module import Module, unpacked
from .quantisation_config import Block
from .stored import FileTensor, Stored, Transposed


class _Fp8(Stored):
    """`scales` has a number for each block. It is one such grid for all of the leading axes, or a grid for each."""

    quantised = True

    def __init__(self, codes: Stored, scales: Stored, block: Block) -> None:
        self._codes, self._scales, self._block = codes, scales, block
        self.where, self.shape = codes.where, codes.shape
        run = math.gcd(self.shape[-1], block[1])
        self.format = next((each for each in FP8 if run % each.block == 0), None)
        self.dtype = self.format.record if self.format else FLOAT32

    def transposed(self) -> Stored:
        return _Fp8(Transposed(self._codes), Transposed(self._scales), self._block[::-1])

    def read(self, start: int, stop: int) -> Array:
        (height, width), grid = self._block, self._scales.shape
        matrices, rows = np.divmod(np.arange(start, stop), self.shape[-2])
        rows = (matrices * grid[-2] + rows // height) % math.prod(grid[:-1])
        stored = self._scales.read(first := int(rows.min()), int(rows.max()) + 1)
        scales = np.ldexp(np.float32(1), stored.astype(int) - 127) if stored.dtype == np.uint8 else stored
        codes, step = self._codes.read(start, stop), self.format.block if self.format else 1
        d = scales.astype(FLOAT32)[rows - first][:, np.arange(0, self.shape[-1], step) // width]
        if self.format is None:
            return np.asarray(codes.astype(FLOAT32) * d)
        return self.format.records(d=d[..., None], codes=codes.view(np.uint8).reshape(*d.shape, step))


def fp8(module: Module, blocks: tuple[Block, ...]) -> Stored:
    """The module's name is that of the weights. Their scale multiplies them, even where its name ends in "inv"."""
    codes = module.tensors[module.name]
    ending = next(filter(module.has, ("_scale_inv", "_scale", "_weight_scale")), None)
    if ending is None:
        module.refuse("is FP8, but has no scale")
    scales = module.tensors.pop(module.name + ending)
    assert isinstance(scales, FileTensor)
    *leading, outputs, inputs = codes.shape
    if math.prod(shape := scales.shape) == 1:
        leading, shape = [], ()
    elif len(shape) == len(leading) + 4 and shape[-3::2] == (1, 1):  # ModelOpt keeps the axes inside a block
        shape = (*shape[:-3], shape[-2])
    shape = (*shape, 1, 1)[: max(len(shape), len(leading) + 2)]
    # Blocks need not divide the matrix. Otherwise there is a scale for it, for each output, or for gate and for up.
    whole_rows = [(outputs // count, inputs) for count in (1, 2, outputs) if outputs % count == 0]
    for height, width in (*blocks, *whole_rows):
        fits = shape == (*leading, ceil_div(outputs, height), ceil_div(inputs, width))
        if fits and scales.dtype in (*FLOATS, np.uint8):
            grid = replace(scales, shape=shape, row_bytes=shape[-1] * scales.dtype.itemsize)
            return _Fp8(codes, grid, (height, width))
    module.refuse(
        f"has scales of {scales.dtype} {list(scales.shape)}, which do not fit its shape {list(codes.shape)} "
        "and the block size in config.json"
    )


class _Nvfp4(Stored):
    """A byte holds two consecutive inputs."""

    quantised = True

    def __init__(self, module: Module, codes: str, second: str, divides: bool) -> None:
        self._scales = module.take(".weight_scale", E4M3.name, None, None)
        outputs, groups = self._scales.shape
        self._codes = module.take(codes, "u1", outputs, 8 * groups)
        one = module.tensors[module.name + second]
        self._second, self._divides = module.take(second, "float", *[1] * len(one.shape)), divides
        self.where, self.shape, self._name = module.where, (outputs, 16 * groups), module.name
        self.format = None if self.shape[1] % NVFP4.block else NVFP4
        self.dtype = NVFP4.record if self.format else FLOAT32

    def read(self, start: int, stop: int) -> Array:
        scales, d = self._scales.read(start, stop).view(np.uint8), self._second.floats(0, 1)
        if scales.max() >= 127 or (self._divides and not d.all()):
            raise RingmillError(f"{self.where}: {self._name} has a scale that NVFP4 forbids; download the model again")
        codes = unpacked(self._codes.read(start, stop), 4)
        if spare := -self.shape[1] % NVFP4.block:
            codes, scales = np.pad(codes, [(0, 0), (0, spare)]), np.pad(scales, [(0, 0), (0, spare // 16)])
        rows = NVFP4.records(
            codes=codes.reshape(len(codes), -1, NVFP4.block),
            scales=scales.reshape(len(codes), -1, NVFP4.block // 16),
            d=1 / d if self._divides else d,
        )
        return rows if self.format else NVFP4.values(rows)[:, : self.shape[1]]


def compressed_nvfp4(module: Module) -> Stored:
    return _Nvfp4(module, ".weight_packed", ".weight_global_scale", divides=True)


def modelopt_nvfp4(module: Module) -> Stored:
    return _Nvfp4(module, ".weight", ".weight_scale_2", divides=False)
