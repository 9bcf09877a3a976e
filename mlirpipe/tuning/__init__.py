"""Searches for faster schedules, and stores those that win.

Read in this order:

| Module | Its job |
|---|---|
| `session` | one run: rounds of proposing, building and timing, then adopting records |
| `workload` | the few calls at which a model with run-time sizes is tuned |
| `graph` | the search for which kernels exist, which comes first |
| `measuring.subject` | the model being tuned, which can be linked with any builds of its kernels |
| `search.task` | one distinct kernel, with its trials and best candidates |
| `search.space` | the tree of a schedule's knobs, and sampling an untried path in it |
| `search.strategies` | random and evolutionary search |
| `search.cost_model`, `search.gaussian_process` | predict a candidate's time |
| `search.transfer` | what won on similar kernels, to try first |
| `search.budget` | which tasks get the next trials |
| `jobs`, `measuring.bench`, `measuring.values` | workers propose, build, check and time |
| `measuring.roofline`, `measuring.peaks`, `measuring.peak_kernels` | a kernel's least time |
| `workers.pool`, `workers.cluster`, `workers.resources` | where jobs go, and what they may use |
| `workers.sandbox`, `workers.fork_server`, `workers.faults` | child processes, which may crash |
| `racing` | the finalists, timed inside the whole model |
| `emulating` | with no GPU: the winners, checked in the emulator |
| `precision` | the search of each layer's precision, which `tolerance` asks for instead |
| `report`, `display` | the result, and the live table |
"""
