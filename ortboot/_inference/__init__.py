"""What a session does once it exists: its memory, tensors on either device, and CUDA graphs.

Each native session of ortboot's has a `Runner`, which serves its `run`. The code for tensors and
for graphs is imported only by programs that use them.
"""
