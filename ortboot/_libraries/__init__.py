"""Finding and loading the NVIDIA libraries that the installed ONNX Runtime needs.

`resolver.resolve` does the finding, by reading files only. It lists what is needed (`plan`), walks
through the folders (`search`), and checks each copy that it meets (`candidates`, `cudnn`). The
result is a `Resolution`, with the files to load and any problems (`problems`, `ort_problems`).
`compatibility` says whether those files can run on a given driver and GPU, and `load` loads them.
"""
