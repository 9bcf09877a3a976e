"""`flex_attention` with ALiBi, a sliding window and a document mask, against Inductor's.

    python benchmarks/flex_attention.py [--tokens N ...] [--rounds N]

Both are called through `torch.compile`, with the same `BlockMask`, on 8 heads of 64 in float32.
"""

import functools
import statistics
from typing import Any

import peers
import publishing
import timing
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

HEADS, WIDTH, WINDOW, DOCUMENTS = 8, 64, 256, 6


def variants(tokens: int) -> dict[str, tuple[Any, Any]]:
    """The `score_mod` and the `mask_mod` of each."""
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS)
    documents = torch.bucketize(
        torch.arange(tokens), torch.randperm(tokens)[: DOCUMENTS - 1].sort()[0]
    )

    def alibi(score: Any, _batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score + slopes[head] * (key - query)

    def causal(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return key <= query

    def window(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (query - key < WINDOW)

    def document(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (documents[query] == documents[key])

    def both(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return window(batch, head, query, key) & document(batch, head, query, key)

    return {
        "ALiBi": (alibi, None),
        "causal ALiBi": (alibi, causal),
        f"window of {WINDOW}": (None, window),
        f"{DOCUMENTS} documents": (None, document),
        "all three": (alibi, both),
    }


def race(tokens: int, score_mod: Any, mask_mod: Any, rounds: int) -> list[str]:
    torch.compiler.reset()
    operands = torch.randn(3, 1, HEADS, tokens, WIDTH).unbind()
    mask = mask_mod and create_block_mask(mask_mod, None, None, tokens, tokens, "cpu")
    args = *(operand.clone() for operand in operands), score_mod, mask
    expected = flex_attention(*args)
    runs = {}
    for backend in ("inductor", "mlirpipe"):
        compiled = torch.compile(flex_attention, backend=backend, dynamic=False)
        runs[backend] = functools.partial(compiled, *args)
        timing.check(backend, [runs[backend]()], [expected])
    times = timing.interleave(runs, rounds)
    milliseconds = [f"{statistics.median(each) * 1e3:.1f}" for each in times.values()]
    return [*milliseconds, timing.against_fastest(times, "mlirpipe", ["inductor"])]


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    torch.manual_seed(0)
    table = publishing.Table("flex", ["Variant", "Tokens", "Inductor, ms", "Ours, ms", "Speed-up"])
    for tokens in flags.tokens:
        for name, functions in variants(tokens).items():
            table.add([name, f"{tokens:,}", *race(tokens, *functions, flags.rounds)])


if __name__ == "__main__":
    main()
