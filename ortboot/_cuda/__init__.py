"""Calls into the loader, the driver and NVIDIA's libraries, through ctypes."""
