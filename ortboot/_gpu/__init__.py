"""The NVIDIA driver and the GPUs: asking about them, naming them, and why they fail."""
