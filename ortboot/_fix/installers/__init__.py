"""One change in the words of each installer, such that its next run keeps it."""
