"""Training helpers that stay right on sharded, quantised, tied, padded and mixture-of-experts models.

Import the module that you need; but for the callbacks, none loads torch until a call requires it.

- `toolkit.params`: parameter counts, freezing, gradient health, and what changed
- `toolkit.tokenizer`: labelling chats, adding tokens, decoding, and seeing what the loss is computed on
- `toolkit.vision`: boxes, masks, keypoints, heat maps and image grids
- `toolkit.checkpoints`: loading weights into a model, and saving a loop so that it resumes exactly
- `toolkit.hub`: files and checkpoints that arrive whole, and whether a run can resume from one
- `toolkit.flops`: training FLOPs and utilisation
- `toolkit.memory`: whether a training run will fit, and what would
- `toolkit.testing`: capturing output
- `toolkit.trainer`: callbacks for `transformers.Trainer`
- `toolkit.lightning`: callbacks for Lightning
- `toolkit.dtypes`, `toolkit.distributed`, `toolkit.introspect`, `toolkit.runtime`, `toolkit.errors`: small helpers
"""

__version__ = "0.1.0"  # the build reads it from here
