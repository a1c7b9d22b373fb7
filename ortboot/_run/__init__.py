"""Code that other programs import: those under `ortboot run`, and PyInstaller."""
