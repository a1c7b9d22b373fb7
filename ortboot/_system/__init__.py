"""The operating system and the Python environment: files, packages, the loader and processes."""
