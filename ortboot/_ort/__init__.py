"""Talking to ONNX Runtime: what to ask of it, how to call it, and how to read its answers."""
