"""Sentence embeddings from all-MiniLM-L6-v2, which is downloaded from Hugging Face at the first load.

pip install -r examples/embed/requirements.txt
inferry serve examples/embed
"""

import os
from typing import Annotated

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import inferry

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

Embeddings = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 384))]


class Embedder(inferry.Model):
    def load(self) -> None:
        self.tokenizer = Tokenizer.from_pretrained(REPOSITORY)
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        # The worker's share of the CPUs. ONNX Runtime, unlike most libraries, has to be told.
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
        self.session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), options)

    def tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    @inferry.batched(max_size=64, cost=tokens, max_cost=1024)
    def predict(self, text: list[str]) -> Embeddings:
        """A vector of length 1 for each text, so that the dot product of two is their cosine similarity."""
        encodings = self.tokenizer.encode_batch(text)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [tokens] = self.session.run(["last_hidden_state"], feeds)
        # Padding is left out of the sum, which keeps a text's vector the same in any batch.
        summed = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)
