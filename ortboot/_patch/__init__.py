"""The checks of `create_session`, for sessions that other libraries create.

`api` has `patch` and `unpatch`. `wrappers` changes the class InferenceSession, and `redirect`
decides what each of its calls should ask for. `workers` hands the patch on to the processes of
multiprocessing, where `on_import` holds it back until ONNX Runtime is imported.
"""
