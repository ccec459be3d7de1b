"""Running users' code so that their process trains afterwards as it would have without us.

Nothing is undone afterwards, because no list of things to undo is ever complete. Instead:

| What could be harmed | What keeps it safe | File |
|---|---|---|
| the model's attributes, dicts, configs and hooks | a copy is run | `copies` |
| real tensors | they are copied on write, or replaced by fake ones | `sandbox`, `fake` |
| grad mode, autocast, dispatch modes | the code runs on a thread of its own | `sandbox` |
| random state | that thread draws from generators of its own | `randomness` |
| warning filters, the compiler, the default dtype | they are switched for that thread alone | `switches` |
| caches outside the model | a fake tensor that is kept becomes real, or raises | `fake`, `values` |
"""
