"""Whether two models are the same function, and if not, where they part.

| Step | File |
|---|---|
| run each model, and keep a small summary of what every module reads and returns | `recording`, `graph`, `sketch` |
| run each again with its last bits disturbed, which shows what rounding does at each place | `recording`, `rounding` |
| pair the two models' activations by their values | `pairing` |
| follow a difference in the outputs back to where it is made | `blame` |
| do the same for the gradients | `backward`, `fused` |
| say what it looks like, and what was not compared | `symptoms`, `notes`, `result` |

`comparison` takes these steps in turn.
"""
