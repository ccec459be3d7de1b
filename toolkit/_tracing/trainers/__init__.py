"""A user's `Trainer`: `settings` reads how it is set up, `data` finds its largest batch, and `steps` runs a copy of it.

No trainer is known by name. Its own methods are called, so subclasses and trl's trainers need no code here.
"""
