"""`mlirpipe.vectorize`, which computes a tile in registers. Read in this order:

op             the transform op, and `mlirpipe.multiply_words` for narrow weights
tile           reads the tiled op as index IR, and finds where its result goes
variants       its forms at ragged edges
segments       and at the edges of pads and concatenations
memory         vector loads and stores
registers      the loops of reductions, with their accumulators
reductions     rewrites that come before those loops: unrolling, and sums across lanes
dot_steps      steps of integer and bf16 sums that are one dot instruction
by_lane        the loops for instructions that take a lane, or multiply small matrices
squares        two rows' sums, in the form that those matrices need
in_tiles       the loops for instructions that multiply whole tiles, as AMX's do
biased         short sums of bytes that need no conversion to floats
unpacking      narrow integers as floats
rounding       roundings to bf16 that can be left out
prefetch       what is fetched while they run
"""
