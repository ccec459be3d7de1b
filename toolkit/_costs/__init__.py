"""What an operator costs, and whether it is forward, backward or recomputation. These files import torch.

A trace and the live meter both count with this package, so they agree. **The cost of a new operator goes into the
table at the end of `formulas`**, and both then count it.

- `formulas` has the FLOPs of each operator, and of a layer whose kernel cannot be seen.
- `counter` is told of each operator that runs, and classifies it.
- `experts` finds the share of an MoE's work that was spent on tokens which were not routed to an expert.
- `parts` says which part of a transformer a module is.
"""
