"""Searches for faster schedules, and stores those that win.

Read in this order:

| Module | Its job |
|---|---|
| `session` | one run: rounds of proposing, building and timing, then adopting records |
| `graph` | the search for which kernels exist, which comes first |
| `measuring.subject` | the model being tuned, which can be linked with any builds of its kernels |
| `search.task` | one distinct kernel, with its trials and best candidates |
| `search.space` | the tree of a schedule's knobs, and sampling an untried path in it |
| `search.strategies` | random and evolutionary search |
| `search.cost_model`, `search.gaussian_process` | predict a candidate's time |
| `search.transfer` | what won on similar kernels, to try first |
| `search.budget` | which tasks get the next trials |
| `jobs`, `measuring.bench` | what a worker does: propose, build, check and time |
| `measuring.roofline`, `measuring.peaks` | the least time that a kernel can take |
| `workers` | child processes that may crash, on this machine or a cluster |
| `workers.resources` | the cores and memory that they may use |
| `racing` | the finalists, timed inside the whole model |
| `report`, `display` | the result, and the live table |
"""
