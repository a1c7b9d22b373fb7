"""The public functions: check the arguments, ask the process, explain a failure."""
