"""What a session does once it exists: its memory, tensors on the GPU, and CUDA graphs.

`attach` gives a session a `Runner`, which then serves its `run`. The code for tensors and for
graphs is imported only by programs that use them.
"""
