"""`ortboot tune`: timing a model on the CPU and under the options that matter."""
