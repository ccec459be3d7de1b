"""Finding out what the steps of a real run cost, for `ThroughputMeter.for_model`. These files import torch.

Cost can depend on any value in a batch, so it is not derived from the batch: the matmuls are counted as they run, by
the `MatmulCounter` of `_costs`.

- `watcher` follows the steps, `calls` hooks into the model, and `step` turns what they saw into the work of one device.
- `batches` counts tokens, on the device and without waiting for it; `windows` says how many keys each one needs.
- `hidden` accounts for kernels that bypass torch's operators, or says that it cannot.
- `forecast` lets steps go uncounted where counting would be felt, once their cost is known to follow from their batch.
- `peak` finds the rate that this work is measured against, and `waiting` times the waits for data.
"""
