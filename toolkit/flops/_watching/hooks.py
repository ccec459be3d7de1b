"""Part of a stored format: a whole model that version 0.1.0 saved under a meter names this function as a hook."""


def do_nothing(*args: object) -> None:
    pass
