"""The user's graph, and which of its ops are compiled.

Read in this order:

| Module | Its job |
|---|---|
| `graph`, `scopes` | the FX graph that the rest reads, and where each of its ops came from |
| `aliasing`, `strides`, `layouts` | views, in-place ops, and results that depend on memory layout |
| `hashing`, `identity`, `constants` | which weights are the same, their snapshot, and folding |
| `rewrites` | change the graph before its ops are expanded |
| `delegation`, `estimates` | which ops are compiled, and the work of those that are not |
| `periods`, `partition` | stretches that repeat; splits the graph around fallbacks |
| `strided_views`, `updates` | results that are views, and those that are written in place |
"""
