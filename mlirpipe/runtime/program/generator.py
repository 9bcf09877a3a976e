"""What a generator has besides its programs.

A step reads some columns of a matrix of tokens, whose rows are padded on the left. Its inputs are:

| Input | Shape | Holds |
|---|---|---|
| tokens | rows, count | the columns to read |
| starts | rows | each row's first column that is not padding |
| seen | columns up to the last one read | nothing: only its size counts |
| kept | last columns that need logits | nothing: only its size counts |
| keys and values | rows, heads, capacity, width | the columns before; it adds those that it reads |
| states | rows, ... | what recurrent layers carry; it updates them |
| sources | rows, ... | the outputs of the encoder, if there is one |

On a GPU, `seen` may be longer, and `kept` is followed by the number of the first column to read.
A step returns float32 logits of the shape [rows, kept, vocabulary].
"""

from dataclasses import dataclass
from typing import Any

from mlirpipe.runtime.program.program import Layout

FEW_TOKENS = 12
"""Of a run-time number of queries, attention does up to this many one by one, which is faster. So
such a pass rounds as one of a single token does, and all longer passes round alike."""
LEADING_INPUTS = 4
"""Those of a step that come before its cache."""
NO_CONTEXT_LIMIT = 1 << 24
"""The context of a model that names none. A row's tokens need this much address space."""


@dataclass(frozen=True)
class Tokenizer:
    definition: bytes
    """The JSON of the `tokenizers` library."""
    chat_templates: dict[str, str]
    special_tokens: dict[str, Any]


@dataclass(frozen=True)
class CacheSpec:
    """The tensors that follow a step's leading inputs, for one row and one token."""

    keys_and_values: tuple[Layout, ...]
    states: tuple[Layout, ...]
    sources: tuple[Layout, ...]

    def shapes(self, rows: Any, capacity: Any, source: Any) -> list[tuple[str, tuple[Any, ...]]]:
        """Each dtype and shape. `source` counts the encoder's tokens, if it has a mask of them."""
        found = [(x.dtype, (rows, x.shape[1], capacity, x.shape[3])) for x in self.keys_and_values]
        others = [(x.dtype, [rows, *x.shape[1:]]) for x in self.states + self.sources]
        if any(each.dtype == "bool" for each in self.sources):
            for _, shape in others[len(self.states) :]:
                shape[2 if len(shape) == 4 else 1] = source
        return [*found, *((dtype, tuple(shape)) for dtype, shape in others)]


@dataclass(frozen=True)
class GeneratorSpec:
    step_count: int
    """So many of the programs are steps, each for some sizes. The rest are the encoder."""
    vocabulary: int
    context: int
    cache: CacheSpec
    source_name: str
    """The keyword of the model's main input, such as `input_ids` or `input_features`."""
    generation_config: dict[str, Any]
    tokenizer: Tokenizer | None = None
