"""The checks of `create_session`, for sessions that other libraries create.

`wrappers` changes the class InferenceSession. `workers` hands the patch on to the processes of
multiprocessing, where `on_import` holds it back until ONNX Runtime is imported.
"""
