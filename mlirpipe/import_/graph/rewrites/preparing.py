"""Runs the rewrites of a captured graph, in their order, and expands its ops."""

import torch

from mlirpipe.import_.graph.constants import Constants, Snapshot
from mlirpipe.import_.graph.delegation import Delegation
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.import_.graph.rewrites.attention_operands import (
    fix_heads_for_training,
    simplify_attention,
    simplify_constant_masks,
    tie_keys_to_values,
)
from mlirpipe.import_.graph.rewrites.block_masks import tabulate_block_masks
from mlirpipe.import_.graph.rewrites.complex_numbers import split_complex
from mlirpipe.import_.graph.rewrites.cuda_ops import respell_cuda_ops
from mlirpipe.import_.graph.rewrites.dropout import seed_dropout, split_dropout
from mlirpipe.import_.graph.rewrites.equalities import substitute_equalities, tie_like_inputs
from mlirpipe.import_.graph.rewrites.progressions import fold_empty_counts
from mlirpipe.import_.graph.rewrites.scans import scans_to_loops
from mlirpipe.import_.graph.strides import use_eager_strides


def prepare(
    graph: Graph,
    snapshot: Snapshot,
    device: torch.device | None,
    *,
    is_for_cpu: bool,
    exact: bool,
    is_body: bool = False,
    may_split: bool = True,
) -> tuple[Constants, Delegation]:
    """With `is_body`, the graph is a branch or a loop, whose symbols the outer graph already uses.

    Without `may_split`, no rewrite cuts the graph into several subgraphs.
    """
    if not is_body:
        tie_like_inputs(graph)
        tie_keys_to_values(graph)
        fix_heads_for_training(graph)
        substitute_equalities(graph)
    use_eager_strides(graph)
    respell_cuda_ops(graph)
    if is_for_cpu:
        split_dropout(graph)
    else:
        seed_dropout(graph, device)
    split_complex(graph)
    scans_to_loops(graph)
    fold_empty_counts(graph)
    tabulate_block_masks(graph)
    simplify_attention(graph, reads_masks=is_for_cpu and may_split and not (exact or is_body))
    while True:
        constants = Constants(graph, snapshot)
        simplify_constant_masks(graph, constants)
        delegation = Delegation(graph, constants, device, is_for_cpu, exact)
        if is_body or not substitute_equalities(graph):
            return constants, delegation
