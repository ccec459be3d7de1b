"""A training run as plain data, with no torch: its settings in `spec`, the sizes of its tensors in `sizes`, and in
`sharding` how those spread over devices."""
