"""`ortboot check` and `ortboot fix`.

ortboot knows the hardware, and the project's own resolver knows the rest. `verdict` finds the
problems and the stacks that would cure them. `command` has an installer try each on a scratch
copy, where `proof` judges a project's new lock. `undo` takes the steps, and can take them back.
"""
