"""The models as every peer gets them: functions from a batch of rows to a batch of answers."""

import os
from pathlib import Path

import numpy as np


def load(name, folder=None):
    """`folder` holds the files of the models that have any."""
    folder = Path(folder or os.environ["BENCH_FILES"])
    if name == "forest":
        import joblib

        return joblib.load(folder / "model.joblib").predict
    if name == "pipeline":
        return _pipeline(folder)
    if name == "embed":
        return _embedder(folder)
    return {"tiny": lambda x: x, "image": lambda x: x.reshape(len(x), -1)[:, :1000]}[name]


def _pipeline(folder):
    import joblib
    import pandas as pd

    model = joblib.load(folder / "model.joblib")
    columns = pd.Index(model.feature_names_in_)
    # For a small batch, one block of objects is faster to build and to transform than a typed array for each column.
    return lambda rows: model.predict(pd.DataFrame(rows, columns=columns, dtype=object, copy=False))


def _embedder(folder):
    """The code of examples/embed, which imports Inferry."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Left to itself, it would start a thread for each core of the host.
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def predict(text):
        encodings = tokenizer.encode_batch(list(text))
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [tokens] = session.run(["last_hidden_state"], feeds)
        summed = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)

    return predict
