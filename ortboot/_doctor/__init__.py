"""`diagnose` and `ortboot doctor`: checking everything, and reporting every problem at once.

`diagnosis` has a child process run the checks of `examine`, and returns a `report`, which `text`
lays out. For a model, `placement` finds where its nodes run, and `cpu_nodes` finds out why. That
takes `graph` and `kernels`, which can be imported only if the package onnx is installed.
"""
