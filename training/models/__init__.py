"""The networks, their configs and their checkpoints. `registry` builds a network from its config.

Networks are upright and NCHW. `serving` wraps them in the layout that engines run fastest.
"""
