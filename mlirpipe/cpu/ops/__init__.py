"""The CPU's transform ops. Start with `vectorize`, which turns a tile into vector code."""
