"""Embed texts with fastembed in two workers, and log where each process's session runs.

The working directory has to hold the model and its tokenizer.
"""

import logging

logging.basicConfig(format="%(process)d %(message)s")
logging.getLogger("ortboot").setLevel(logging.INFO)

if __name__ == "__main__":
    import ortboot

    ortboot.patch(override_cpu=True)
    from fastembed import TextEmbedding

    model = TextEmbedding(specific_model_path=".", cache_dir=".", cuda=False, local_files_only=True)
    print(len(list(model.embed(["a b", "b"] * 8, batch_size=2, parallel=2))))
