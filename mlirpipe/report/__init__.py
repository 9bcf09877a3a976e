"""Profiles, and the pages and traces made from them.

Read in this order:

| Module | Its job |
|---|---|
| `profile` | `Profile`, and its tables as text |
| `events`, `layers` | time each kernel and fallback, and each module in eager |
| `breakdown`, `sharing`, `row` | add those up by scope and by kernel |
| `losses` | find the largest losses |
| `page`, `plot`, `listing`, `trace`, `text` | the HTML page, the Chrome trace, numbers as text |
| `culprit`, `agreement` | find where a wrong result first differs, for `mlirpipe run --check` |
"""
