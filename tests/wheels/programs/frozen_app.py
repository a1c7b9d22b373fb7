"""An app to freeze. It uses each part of ortboot, and prints what it saw."""

import json
import warnings

import ortboot

plan = ortboot.preload(strict=False)
with warnings.catch_warnings(record=True) as caught:
    session = ortboot.create_session("model.onnx", fallback="cpu")
    ortboot.patch(fallback="cpu")
    import onnxruntime

    theirs = onnxruntime.InferenceSession("model.onnx")

seen = {
    "libraries": plan.libraries,
    "providers": [session.get_providers()[0], theirs.get_providers()[0]],
    "warnings": [str(each.message) for each in caught],
    "report": ortboot.diagnose().to_dict(),
}
print(json.dumps(seen))
