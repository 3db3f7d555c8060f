"""The route for a model that cannot be recorded: its micro-batches take turns in threads.

A thread can wait in the middle of a forward or backward pass, as a rank does in `SyncBatchNorm`.
One micro-batch in its thread is a lane. Only one lane runs at a time, and the tensors of the
others wait in the stash. A step has three passes, which cost what two passes and a backward do:

1. `statistics` takes the lanes from one BatchNorm call to the next, and leaves no other trace.
2. `schedule` runs the micro-batches in order on the caller's thread, with those statistics. This
   pass has the lasting effects, and keeps its graphs with their `saved` tensors in the stash. It
   must meet the same statistics again, so nothing that taking turns could spoil goes unnoticed.
3. `schedule` takes the lanes back through their graphs, from one call to the one before.

`threads` and `paging` serve the first and last pass. `scratch` keeps their Python state apart.
"""
