"""Rewriting a model's convolutions as matrix products, for which cuDNN has nothing to plan.

These are pure functions. They need `onnx`, so this folder is imported only when a model is to be
rewritten.
"""
