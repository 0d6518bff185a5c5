"""Embeds texts with ONNX Runtime, as a program without sentence-transformers would."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.inputs.workload import THREADS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_EXPORTED = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256


class OnnxEmbedder:
    """An OnnxEmbedder runs one of MODEL's published ONNX files, and pools and normalizes as MODEL does."""

    def __init__(self, file_name: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        self._session = onnxruntime.InferenceSession(hf_hub_download(_EXPORTED, f"onnx/{file_name}"), options)
        self._tokenizer = Tokenizer.from_pretrained(MODEL)
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.no_padding()

    def embed(self, texts: list[str], batch_size: int) -> np.ndarray:
        """Sorts the texts by length, so that a batch has little padding."""
        token_ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda index: len(token_ids[index]))
        batches = []
        for start in range(0, len(order), batch_size):
            batches.append(self._embed_batch([token_ids[index] for index in order[start : start + batch_size]]))
        return np.concatenate(batches)[np.argsort(order)]

    def _embed_batch(self, token_ids: list[list[int]]) -> np.ndarray:
        padded = np.zeros((len(token_ids), len(token_ids[-1])), np.int64)
        mask = np.zeros_like(padded)
        for row, ids in enumerate(token_ids):
            padded[row, : len(ids)] = ids
            mask[row, : len(ids)] = 1
        inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": np.zeros_like(padded)}
        (hidden,) = self._session.run(None, inputs)
        sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
