"""The model that is traced, and what to call it with.

`from_config` and `meta_copy` give a model on the meta device, and `stand_in` sets it up as the run would. `samples`
makes up a batch for it, and `positions` names a length that it cannot read.
"""
