"""`rolloutd train`: transformers under FSDP2, as a plain client of the buffer.

`launch` starts the services and the ranks. Each rank runs `loop`, in which a `Learner` turns a
batch into an update of the model that `policy` has loaded.
"""
