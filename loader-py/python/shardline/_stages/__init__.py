"""What a batch passes through between the core and the trainer.

One stage takes batches from the core: `direct`, or with the caller's functions `transform` or `workers`.
Another may then copy them to the `device`. None of them holds a position.
"""
