"""Saved programs.

Read in this order:

| Module | Its job |
|---|---|
| `saved`, `encoding`, `archive` | from the contents down to the bytes |
| `mapping`, `memory` | where loaded weights lie |
| `replacing` | writes a file whole or not at all |
"""
