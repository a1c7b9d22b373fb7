"""What `ortboot run` does: start a program, and patch ONNX Runtime in each Python that it starts.

`program` finds the program and starts it, with two variables in its environment. PYTHONPATH gets
the folder `site`, whose `sitecustomize` every Python imports at start-up. That reads the settings
from ORTBOOT_RUN, and hands them to `hook`, which preloads and patches.

For a Python that ignores PYTHONPATH or has lost it, the wheel installs `ortboot.pth` and its
successor `ortboot.start`. They have `_ortboot_startup` put the folder `site` back on the path.
"""
