"""Which schedule a matmul or attention gets at a given shape, and roughly how long that takes."""

import math
from dataclasses import dataclass
from functools import cached_property

from mlirpipe.gpu import tilings
from mlirpipe.gpu.hopper import attention, matmul
from mlirpipe.gpu.hopper.tiles import SPAN
from mlirpipe.gpu.mapping.attention import AttentionWork
from mlirpipe.gpu.mapping.contraction import MatrixWork, product_sums, split_k
from mlirpipe.gpu.mapping.products import HALVES, MMA_ROWS
from mlirpipe.gpu.tilings import AttentionChoice, MatrixChoice, Shape
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import Load, outer_nodes
from mlirpipe.records.decisions import Choices
from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.sizes import Size

_LARGE_FLOPS = 1 << 32
"""cuBLAS is the default from these flops on (10 us on an H100): it repays cutting a CUDA graph."""
_STEP_CLOCKS, _CLOCKS_PER_SUM = 300, 2.5
_CLOCKS_PER_RESULT, _CLOCKS_PER_BYTE = 30, 6
"""A thread's time for a step along K and for the epilogue, to match the emulator's estimate."""
_SCORES_PER_CLOCK = 8
"""For a multiprocessor's softmax, which takes about 16 instructions for each score."""
_KEYS_CLOCKS = 700
"""What a tile of keys costs, however small: the wait for it, and rescaling the sums."""
_BUSY_ROWS = 4 * MMA_ROWS
"""The queries that it takes to give each of a multiprocessor's four schedulers a warp."""

MatmulSetting = MatrixChoice | matmul.WarpgroupChoice | None
"""None is cuBLAS."""
AttentionSetting = AttentionChoice | attention.WarpgroupChoice


def is_large(shape: Shape) -> bool:
    return 2 * math.prod(shape) >= _LARGE_FLOPS


@dataclass(frozen=True)
class MatmulDefaults:
    work: MatrixWork
    spec: GpuSpec
    tf32: bool
    leaves_large_to_cublas: bool

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.work)

    @cached_property
    def tilings(self) -> tilings.MatrixTilings:
        return tilings.MatrixTilings(self.work, self.spec, self.tf32)

    @cached_property
    def suits_wgmma(self) -> bool:
        work = self.work
        return self.spec.has_wgmma and matmul.suits(work) and _has_one_total(work, self.shape.k)

    def wgmma_pays(self, shape: Shape) -> bool:
        """Few tiles would leave most of the GPU idle, unless they split K."""
        return self.suits_wgmma and min(shape[1:]) >= SPAN and self.tilings.at(shape).splits == 1

    def at(self, shape: Shape) -> MatmulSetting:
        if self.leaves_large_to_cublas and is_large(shape):
            return None
        if self.wgmma_pays(shape):
            return matmul.default_choice(self.work, self.spec, shape)
        return self.tilings.at(shape)

    def clocks(self, setting: MatmulSetting, shape: Shape) -> float:
        if setting is None:
            rate = self.tilings.fma_per_clock * self.spec.multiprocessors
            return math.prod(shape) / rate if is_large(shape) else math.inf
        if isinstance(setting, MatrixChoice):
            busy, threads = self.tilings.clocks(setting, shape), setting.threads
            steps = split_k(shape.k, setting.depth, setting.splits)[0]
        else:
            busy = matmul.clocks(self.work, self.spec, setting[:2], shape)
            threads, steps = 2 * setting.rows, ceil_div(shape.k, setting.depth)
        # With few blocks, nothing hides the time that one thread takes from start to end.
        results = setting.rows * setting.columns / threads
        step = _STEP_CLOCKS + _CLOCKS_PER_SUM * results * len(self.work.rights)
        return math.hypot(busy, steps * step + results * self._epilogue_clocks)

    @cached_property
    def _epilogue_clocks(self) -> float:
        """For each result of a thread, which waits for what the epilogue loads."""
        loads = [node for node in outer_nodes([self.work.task.body]) if isinstance(node, Load)]
        return _CLOCKS_PER_RESULT + _CLOCKS_PER_BYTE * sum(BYTES[load.dtype] for load in loads)

    def choices(self, setting: MatmulSetting) -> Choices:
        return {"cublas": 1} if setting is None else {"cublas": 0, **_knobs(setting)}


@dataclass(frozen=True)
class AttentionDefaults:
    work: AttentionWork
    spec: GpuSpec

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.work)

    @cached_property
    def suits_wgmma(self) -> bool:
        work, keys = self.work, self.shape.columns
        return self.spec.has_wgmma and attention.suits(work) and _has_one_total(work, keys)

    def wgmma_pays(self, shape: Shape) -> bool:
        return self.suits_wgmma and min(shape[1:]) >= SPAN

    def at(self, shape: Shape) -> AttentionSetting:
        if self.wgmma_pays(shape):
            return attention.default_choice(self.spec, shape)
        choice = tilings.default_attention_choice(self.work, self.spec, shape)
        assert choice is not None  # Every shape may have the smallest tile, and one shape has some.
        return choice

    def clocks(self, setting: AttentionSetting, shape: Shape) -> float:
        spec, heads = self.spec, sum(self.work.longest_heads)
        splits = setting.splits if isinstance(setting, AttentionChoice) else 1
        rate = spec.tensor_fma_per_clock if self.work.key.dtype in HALVES else spec.fma_per_clock
        blocks = shape.batch * ceil_div(shape.rows, setting.rows) * splits
        waves = ceil_div(blocks, spec.multiprocessors)
        scores = max(waves * setting.rows, _BUSY_ROWS) * setting.keys
        loading = waves * setting.keys * heads * 2 / tilings.LOADED_BYTES_PER_CLOCK
        step = scores * (heads / rate + 1 / _SCORES_PER_CLOCK) + loading
        steps = split_k(shape.columns, setting.keys, splits)[0]
        return steps * (step + _KEYS_CLOCKS) + (splits > 1) * tilings.LAUNCH_CLOCKS

    def choices(self, setting: AttentionSetting) -> Choices:
        return _knobs(setting)


def _knobs(setting: MatrixChoice | matmul.WarpgroupChoice | AttentionSetting) -> Choices:
    if isinstance(setting, MatrixChoice | AttentionChoice):
        return {"wgmma": 0, **setting._asdict()}
    return {"wgmma": 1, **{f"wgmma.{name}": value for name, value in setting._asdict().items()}}


def _has_one_total(work: MatrixWork | AttentionWork, terms: Size) -> bool:
    """Whether a sum of `terms` needs no blocks, for which Hopper's kernels lack the registers."""
    blocking = product_sums(work.task, "f16", tensor_cores=True)
    return blocking is None or not blocking.cuts(terms)
