"""Finding the cause of a NaN, and noticing gradient spikes and a run that has stopped learning.

`nonfinite` follows one pass closely, and is for use after a fault. `monitor` watches every step cheaply: `probes`
measure the gradients (`passes` says when, `norms` how, `clipping` spares them the read, and `reading` sums them over
ranks), `history` and `updates` judge the figures, and `batches` keeps the inputs, to run them through `nonfinite`.
"""
