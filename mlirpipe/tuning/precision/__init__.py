"""Searches for the fastest precision of each layer that keeps the model's error within a tolerance.

Read in this order:

| Module | Its job |
|---|---|
| `search` | one run: uniform precisions, then mixtures of them, then a race |
| `sensitivity` | what rounding each layer would add to the error, from one backward pass |
| `savings` | what it would save, by flops, bytes and the roofline; what it did save |
| `forecast` | those predictions for every layer and kind, corrected by the trials |
| `assignment` | the fastest choice of kinds for a given error, and its patterns |
| `findings` | the result, which the database keeps for the profile |
"""
