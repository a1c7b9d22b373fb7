"""The models that are timed. Their weights are random, which changes no timing."""

import os
import warnings

SHAPES = {"conv": (1, 3, 224, 224), "resnet50": (1, 3, 224, 224), "encoder": (1, 128, 512)}


def export(name, folder):
    """Write a model unless it is there, and return its path. Needs torch and torchvision."""
    path = os.path.join(folder, f"{name}.onnx")
    if os.path.exists(path):
        return path
    import torch

    torch.manual_seed(0)
    if name == "conv":
        module = torch.nn.Conv2d(3, 16, 3)
    elif name == "resnet50":
        import torchvision

        module = torchvision.models.resnet50()
    else:
        layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
        module = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    os.makedirs(folder, exist_ok=True)
    partial = f"{path}.{os.getpid()}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.ones(SHAPES[name]),)
        torch.onnx.export(module.eval(), example, partial, input_names=["x"], dynamo=False)
    os.replace(partial, path)
    return path
