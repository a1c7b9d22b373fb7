"""A user's test suite, on a machine whose cuDNN 8 lacks a part."""

import ctypes

import ortboot


def test_plain():
    ctypes.WinDLL("site/nvidia/cudnn/bin/cudnn64_8.dll").cudnnGetVersion()


def test_ortboot():
    ortboot.create_session("model.onnx")
