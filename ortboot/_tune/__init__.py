"""`ortboot tune`: timing a model on the CPU, and on the GPU under the options that matter.

`command` has the steps. It makes the `inputs`, has child processes run the `trials`, and makes its
`choice` among the candidates. `report` turns the outcome into text or JSON.
"""
