"""The new content of the files that a fix writes."""
