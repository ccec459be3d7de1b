"""Run one training step without memory or side effects, and return it as data: a `Trace`.

One trace answers three questions. `flops` adds up its operators' FLOPs, `memory` its allocations, and `planning`
prices both. `job` goes from a user's arguments to a trace.

    model or config, RunSpec ─► stand-in ─► copy with fake tensors ─► forward and backward ─► Trace
                                models/     isolation/                step, recorder          trace

1. `models` builds the stand-in: the model on the meta device, with the run's dtypes, adapters, quantisation and
   checkpointing. `folding` makes its identical layers share one module.
2. `step` runs a copy of it in a sandbox from `isolation`, on fake tensors that pass for a CPU's, through
   `passes`: the model itself, the user's step, or one of the `trainers`. `kernels` stands in
   for what a GPU, bitsandbytes or Liger would run instead.
3. `recorder` notes each operator, with its cost from `_costs` and its memory from `allocations`. `uncounted` names the
   weights whose work has no formula. `folding` then repeats the records for the layers that were skipped.

`optimizer` steps an optimizer in the same way. All files but `trace` and `job` import torch, so features import them
inside the functions that need them.
"""
