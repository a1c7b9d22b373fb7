"""What to load, and what stands in the way. Reads the installation's files; changes nothing."""
