"""Small private helpers that any layer may import. None of them loads a heavy library."""
