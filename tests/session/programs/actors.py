"""Two actors of Ray, which create their sessions in a method."""

import ray

import ortboot


@ray.remote(num_gpus=0.5)
class Model:
    def load(self, path):
        self.session = ortboot.create_session(path)
        return self.session.get_providers()[0]


models = [Model.remote() for _ in range(2)]
try:
    print(ray.get([model.load.remote("model.onnx") for model in models]))
except ray.exceptions.RayTaskError as failure:
    print(failure.cause.code, failure.cause.fix)
