"""A tunable GPU matmul whose every step is one of upstream MLIR's transform ops. Needs `[cuda]`.

Tiles go through shared memory, in a pipeline of `cp.async`, to `mma.sync`. Upstream's rewrite to
tensor cores takes f32, which it rounds to tf32, so the default schedule is given tf32 too.
"""

import torch
from torch_mlir import ir
from torch_mlir.dialects import transform
from torch_mlir.dialects.transform import bufferization, gpu, loop, memref, nvgpu, structured

import mlirpipe

MMA = 16, 8, 4
"""The rows, columns and depth of one instruction."""
WARPS = ["#gpu.warp<linear_dim_1>", "#gpu.warp<linear_dim_0>"]
THREADS = ["#gpu.thread<linear_dim_1>", "#gpu.thread<linear_dim_0>"]


def upstream_matmul(s):
    products = [op for op in s.payload.regions[0].blocks[0] if op.name == "linalg.matmul"]
    s.only_if(len(products) == len(s.stages) == 1 and s.stages[0].dtype == "f32")
    (m, k), (_, n) = (operand.type.shape for operand in products[0].inputs)
    s.only_if(all(size > 0 and size % 64 == 0 for size in (m, n, k)))
    rows, columns = s.knob("rows", [64, 32]), s.knob("columns", [64, 32])
    depth, stages = s.knob("depth", [16, 32]), s.knob("stages", [2, 3, 4])
    s.require(k > depth * stages, "more steps along K than stages")
    any_op = transform.AnyOpType.get()

    # A block for each tile of the result, and a loop along K whose operands are in shared memory.
    product, blocks = s.tile_parallel(
        s.parts(), [rows, columns], ["#gpu.block<y>", "#gpu.block<x>"]
    )
    s.fuse(find(s.function, "linalg.fill"), blocks)
    padding = structured.PadOp(
        s.tile(product, [0, 0, depth]),
        padding_values=[ir.FloatAttr.get_f32(0)] * 3,
        padding_dimensions=[0, 1, 2],
        nofold_flags=[1, 1, 0],
        copy_back_op="none",
    )
    shared = ir.Attribute.parse("#gpu.address_space<workgroup>")
    structured.BufferizeToAllocationOp(padding.pad, memory_space=shared, memcpy_op="linalg.copy")
    structured.structured_eliminate_empty_tensors(simplified(s.function))
    module = bufferization.OneShotBufferizeOp(
        transform.get_parent_op(any_op, s.function, op_name="builtin.module"),
        bufferize_function_boundaries=True,
        function_boundary_type_conversion=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1),
    ).result
    kernel = simplified(find(module, "func.func"))
    bufferization.bufferization_buffer_loop_hoisting(kernel)
    buffers = transform.cast(
        transform.OperationType.get("memref.alloc"), find(kernel, "memref.alloc")
    )
    memref.memref_multibuffer(any_op, buffers, int(stages), skip_analysis=True)

    # 128 threads copy 16 bytes each at a time, and four warps each multiply a quarter of the tile.
    copies = transform.split_handle([any_op] * 2, find(kernel, "linalg.copy"))
    for copy, (height, width) in zip(copies, [(rows, depth), (depth, columns)], strict=True):
        own, threads = s.tile_parallel(copy, [height * width // 512, 4], THREADS)
        unroll(own, [height * width // 512, 4], [1, 4])
        structured.VectorizeOp(find(simplified(threads), "linalg.copy"))
    quarter = [rows // 2, columns // 2]
    unroll(
        s.tile_parallel(find(kernel, "linalg.matmul"), quarter, WARPS)[0], [*quarter, depth], MMA
    )
    launch = gpu.MapForallToBlocks(simplified(kernel), generate_gpu_launch=True).result
    launch = gpu.MapNestedForallToThreads(launch, block_dims=[32, 4, 1]).result
    kernel = transform.get_parent_op(any_op, launch, op_name="func.func")
    nvgpu.nvgpu_rewrite_matmul_as_mma_sync(find(kernel, "linalg.matmul"))

    # The copies become asynchronous, and run ahead of the products.
    simplified(kernel, "vector.cast_away_vector_leading_one_dim", "memref.fold_memref_alias_ops")
    kernel = nvgpu.nvgpu_create_async_groups(any_op, kernel, bypass_l1=True)
    along_k = find(kernel, "scf.for")
    nvgpu.nvgpu_pipeline_shared_memory_copies(any_op, along_k, int(stages), peel_epilogue=True)


def find(inside, name):
    return structured.MatchOp.match_op_names(inside, [name]).result


def simplified(op, *patterns):
    with ir.InsertionPoint(transform.ApplyPatternsOp(op, apply_cse=True).patterns):
        for name in ("canonicalization", *patterns):
            ir.Operation.create(f"transform.apply_patterns.{name}")
    return op


def unroll(op, shape, piece):
    """Into pieces with no loop around them, since the pipeliner takes only a flat body."""
    loops = structured.TileUsingForOp(op, sizes=list(piece)).loops
    for each, whole, part in reversed(list(zip(loops, shape, piece, strict=True))):
        loop.loop_unroll(each, whole // part)


def main():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    operands = tuple(torch.randint(-8, 8, shape).float() for shape in [(128, 256), (256, 128)])
    default = mlirpipe.Pipeline.default("sm_80")
    schedule = mlirpipe.register_schedule("upstream-matmul")(upstream_matmul)
    upstream = default.insert_before("mlirpipe-gpu-schedule", schedule)
    for name, pipeline in {"Upstream's ops": upstream, "The default": default}.items():
        compiled = mlirpipe.compile(
            torch.mm, operands, target="sm_80", emulate=True, pipeline=pipeline
        )
        assert torch.equal(compiled(*operands), torch.mm(*operands))  # Small integers are exact.
        counts = str(compiled.profile(*operands)).rpartition("\n\n")[2]
        print(f"{name}:\n{counts}")
    torch.backends.cuda.matmul.fp32_precision = "none"


if __name__ == "__main__":
    main()
