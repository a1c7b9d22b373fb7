"""What is installed, read into values."""
