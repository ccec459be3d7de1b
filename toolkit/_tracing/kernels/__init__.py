"""Stand-ins for the kernels that a real run would launch, but that a CPU without those libraries does not have.

Each is an operator named `toolkit.*` that allocates what the real kernel does, its scratch memory as further results.
So it appears in a trace as any other operator, and has its FLOPs in `_costs.formulas`.
"""
