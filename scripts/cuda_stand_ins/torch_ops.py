"""Replaces torch's CUDA kernels with its CPU kernels, which work on the same memory."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from captures import record
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
_LAUNCHES_NO_KERNEL = re.compile(
    r"empty|resize_$|set_$|as_strided$|view|_reshape_alias|unfold$|record_stream|is_set_to"
    r"|_local_scalar_dense|_fused_sdp_choice|is_pinned|_pin_memory|_efficientzero|_nested|.*sparse"
).match
_MAY_MIX_DEVICES = ("copy_", "index", "index_put_", "_index_put_impl_")
_RUNS_ON_THE_CPU = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _on_host(item: Any) -> Any:
    if isinstance(item, torch.device | torch.Generator):
        return torch.device("cpu") if isinstance(item, torch.device) else None
    if not (isinstance(item, torch.Tensor) and item.is_cuda):
        return item
    if not item.numel():
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="cpu")
    storage, cpu = item.untyped_storage(), torch.device("cpu")
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    twin = torch.empty(0, dtype=item.dtype, device=cpu)
    return twin.set_(same, item.storage_offset(), item.shape, item.stride())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_cuda_kernel(op: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = _tensors((args, kwargs))
        if any(each.is_cpu and each.dim() for each in given):
            if op._opname not in _MAY_MIX_DEVICES:
                raise RuntimeError(f"{op} expected all tensors to be on the same device")
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{op} cannot read the host's memory during a capture")
        operands, keywords = tree_map(_on_host, (args, kwargs))
        originals = dict(zip(map(id, _tensors((operands, keywords))), given, strict=True))
        targets = []

        def on_device(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            if (twin := originals.get(id(result))) is None:
                layout = result.shape, result.stride()
                twin = torch.empty_strided(*layout, dtype=result.dtype, device="cuda")
            elif twin.shape != result.shape:  # It was given as `out`.
                twin.resize_(result.shape)
            targets.append(_on_host(twin))
            return twin

        def store(results: Any) -> None:
            for target, result in zip(targets, _tensors(results), strict=True):
                if target.data_ptr() != result.data_ptr():
                    target.copy_(result)

        moved = tree_map(on_device, results := function(*operands, **keywords))
        store(results)
        stream = torch._C._cuda_getCurrentRawStream(0)
        record(lambda: store(function(*operands, **keywords)), stream)
        return moved

    return kernel


def _taking_numbers(op: Any) -> Callable[..., Any]:
    """A kernel in Python is given a number where the dispatcher had made a tensor of it."""
    tensors = [str(each.type) == "Tensor" for each in op._schema.arguments]

    def run(*args: Any, **kwargs: Any) -> Any:
        wanted = (arg for arg, is_tensor in zip(args, tensors, strict=False) if is_tensor)
        has_number = any(isinstance(arg, int | float) for arg in wanted)
        return (op.overloadpacket if has_number else op)(*args, **kwargs)

    return run


def _attention(op: Any) -> Callable[..., Any]:
    """For each of CUDA's three, and its gradient, which computes the log-sum-exp again."""

    def run(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        names = [each.name for each in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        heads = [given[name].float() for name in ("query", "key", "value")]
        bias = given.get("attn_bias")
        flags = 0.0, given.get("is_causal", False)
        options = {"attn_mask": bias if bias is None else bias.float(), "scale": given.get("scale")}
        both = aten._scaled_dot_product_flash_attention_for_cpu(*heads, *flags, **options)
        results = both[:1]
        if names[0].startswith("grad"):
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            results = backward(args[0].float(), *heads, *both, *flags, **options)
        unused = op._schema.returns[len(results) :]
        return (
            *(each.to(args[0].dtype) for each in results),
            *(torch.empty(0) if str(each.type) == "Tensor" else 0 for each in unused),
        )

    return run


def _widening(op: Any) -> Callable[..., Any]:
    return lambda x, dim, to_float: op(x.float() if to_float else x, dim, False)


def _cudnn_batch_norm(*args: Any) -> tuple[torch.Tensor, ...]:
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _gru_cell(*args: Any) -> tuple[torch.Tensor, ...]:
    """torch runs this and the next only to learn their shapes. Any other use shows as NaN."""
    state = torch.full_like(args[2], torch.nan)
    return state, state.repeat(1, 5)


def _gru_cell_backward(gradient: torch.Tensor, _saved: Any, has_bias: bool) -> tuple[Any, ...]:
    state = torch.full_like(gradient, torch.nan)
    gates = [state.repeat(1, 3) for _ in range(2)]
    return *gates, state, *(each.sum(0) if has_bias else None for each in gates)


def _refuse(op: Any, *_args: Any, **_kwargs: Any) -> None:
    raise NotImplementedError(f"torch_ops.py does not run {op} on the CPU")


def install() -> None:
    has_kernel, functions = torch._C._dispatch_has_kernel_for_dispatch_key, {}
    for full in torch._C._dispatch_get_all_op_names():
        name, _, overload = full.removeprefix("aten::").partition(".")
        if "::" in name or _LAUNCHES_NO_KERNEL(name) or not has_kernel(full, "CUDA"):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if any(has_kernel(full, key) for key in _RUNS_ON_THE_CPU):
            functions[op] = _taking_numbers(op)
        elif re.fullmatch(r"_scaled_dot_product_\w+_attention(_backward)?", name):
            functions[op] = _attention(op)
        elif "cudnn" in name:  # torch would crash, for want of a handle.
            functions[op] = functools.partial(_refuse, op)
    # These pick a device's kernel themselves.
    for packet in (aten.copy_, aten.convolution, aten.convolution_backward):
        functions[packet.default] = packet.default
    functions |= {op: _widening(op) for op in (aten._softmax.default, aten._log_softmax.default)}
    functions[aten.cudnn_batch_norm.default] = _cudnn_batch_norm
    functions[aten.cudnn_grid_sampler.default] = lambda *x: aten.grid_sampler_2d(*x, 0, 0, True)
    functions[aten._thnn_fused_gru_cell.default] = _gru_cell
    functions[aten._thnn_fused_gru_cell_backward.default] = _gru_cell_backward
    with warnings.catch_warnings(action="ignore"):
        for op, function in functions.items():
            _LIBRARY.impl(op, _as_cuda_kernel(op, function), "CUDA", allow_override=True)
    torch.cuda._sleep = lambda _cycles: None
