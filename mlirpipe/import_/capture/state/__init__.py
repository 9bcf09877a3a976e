"""What a model keeps from call to call.

Read in this order:

| Module | Its job |
|---|---|
| `buffers`, `watcher` | follow the buffers that a model assigns |
| `places`, `python_state` | find and undo what a call changes in Python objects |
| `stage`, `provenance`, `rehearsal`, `stores` | refuse such changes, or repeat them |
| `weight_stamp` | notices that frozen weights have changed |
"""
