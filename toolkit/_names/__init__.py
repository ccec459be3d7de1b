"""What names say, with no tensor at hand and without torch.

`patterns` folds repeated layers for display. `matching` pairs a checkpoint's tensors with a model's, `renames` applies
and suggests renames, and `misfit` words what is left over. `saves` knows the names of the files in a run's folder.
"""
