"""`mlirpipe.block_attention`, which computes attention a block of keys at a time. Read in order:

op             the transform op
work           attention's parts, as the two forms need them
loops          the emitter that both write with
many_queries   queries across the lanes, and an online softmax
in_bf16        the same, with dot instructions
in_squares     and with those that multiply small matrices
few_queries    keys split among threads, as decoding needs
gradient       `mlirpipe.block_attention_gradient`, for the backward pass
"""
