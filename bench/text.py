"""Hugging Face text models through OpenAI's routes, beside the same models in their own libraries."""

import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench import calls, load, servers, workloads
from bench.targets import EIGHT_STREAMS, FASTEMBED, GENERATE, INFINITY, OURS, OURS_ON_ONNX, SENTENCE_TRANSFORMERS
from bench.workloads import Workload

_EMBEDDER, _ONNX_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Infinity's ONNX engine and its BetterTransformer do not import with later releases of optimum or transformers.
_INFINITY_PACKAGES = ["infinity-emb[server,torch,optimum]==0.0.78", "torch==2.13.0", "optimum==1.24.0"]
_INFINITY_PACKAGES += ["transformers==4.48.3", "datasets==3.6.0", "pyarrow==20.0.0"]
_INFINITY_ENGINES = {
    "PyTorch": f"--model-id {_EMBEDDER}",
    "ONNX": f"--model-id {_ONNX_EMBEDDER} --engine optimum --onnx-do-not-prefer-quantized --pooling-method mean",
}
_BATCH_SIZES = (4, 8, 32)
_TOPICS = ("rivers", "trains", "gardens", "winter", "markets", "letters", "machines", "villages")
_TOKENS_A_SECOND = 48


def embeddings(run):
    import fastembed
    import torch
    from fastembed.common.model_description import ModelSource, PoolingType
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    library, texts = SentenceTransformer(_EMBEDDER, device="cpu"), workloads.sentences()
    workload = Workload(_EMBEDDER.partition("/")[2], texts, library.encode(texts), by_count=True)
    fastembed.TextEmbedding.add_custom_model(_ONNX_EMBEDDER, PoolingType.MEAN, True, ModelSource(_ONNX_EMBEDDER), 384)
    fast = fastembed.TextEmbedding(_ONNX_EMBEDDER, str(run.scratch), threads=1)
    in_process = {
        SENTENCE_TRANSFORMERS: library.encode,
        FASTEMBED: lambda *given, **size: [*fast.embed(*given, **size)],
    }
    with servers.group() as launch:
        turns = {
            name: load.turn(run, launch(servers.inferry(run, calls.Embeddings(workload), f"hf://{model}")), 32)
            for name, model in ((OURS, _EMBEDDER), (OURS_ON_ONNX, _ONNX_EMBEDDER))
        }
        for name, encode in in_process.items():
            sizes = {
                f"batches of {n}": functools.partial(_encode, run, workload, encode, n) for n in (*_BATCH_SIZES, 256)
            }
            turns[name] = run.best("embeddings", name, sizes)
        settings = {name: load.turn(run, launch(server), 32) for name, server in _infinity(run, workload)}
        turns[INFINITY] = run.best("embeddings", INFINITY, settings)
        run.compare("embeddings", turns)


def generation(run):
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(_GENERATOR, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_GENERATOR)

    @functools.cache
    def expected(topic, tokens):
        prompt = tokenizer.apply_chat_template(_messages(topic), add_generation_prompt=True, return_tensors="pt")
        with run.on_server_core():
            sequence = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0]
        return tokenizer.decode(sequence[prompt["input_ids"].shape[1] :])

    def direct(seconds):
        started, tokens = time.perf_counter(), math.ceil(_TOKENS_A_SECOND * seconds)
        expected.__wrapped__(_TOPICS[0], tokens)
        return {"rate": tokens / (time.perf_counter() - started)}

    def served(port, streams, seconds):
        topics, tokens = _TOPICS[:streams], math.ceil(_TOKENS_A_SECOND * seconds)
        with ThreadPoolExecutor(streams) as pool:
            started = time.perf_counter()
            texts = list(pool.map(lambda topic: calls.Chat(_GENERATOR).stream(port, _messages(topic), tokens), topics))
            rate = streams * tokens / (time.perf_counter() - started)
        errors = sum(text != expected(topic, tokens) for topic, text in zip(topics, texts, strict=True))
        return {"rate": rate, "errors": errors}

    with servers.inferry(run, calls.Chat(_GENERATOR), f"hf://{_GENERATOR}") as server:
        one, eight = (functools.partial(served, server.ports["http"], streams) for streams in (1, 8))
        run.compare("generation", {OURS: one, EIGHT_STREAMS: eight, GENERATE: direct})


def _messages(topic):
    return [{"role": "user", "content": f"Write a long essay about {topic}."}]


def _encode(run, workload, encode, batch_size, seconds):
    """The library is given all of a turn's sentences in one call."""
    indexes = load.share_of(workload.samples, seconds)
    with run.on_server_core():
        started = time.perf_counter()
        vectors = encode([workload.samples[index] for index in indexes], batch_size=batch_size)
        rate = len(indexes) / (time.perf_counter() - started)
    np.testing.assert_allclose(vectors, workload.expected[indexes], atol=1e-5)
    return {"rate": rate}


def _infinity(run, workload):
    """Yield each setting's name and its server, which has not started yet."""
    environment = servers.install("infinity", _INFINITY_PACKAGES, alone=False)
    variables = {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}", "HF_HOME": str(environment / "hub")}
    variables |= {"DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
    for engine, flags in _INFINITY_ENGINES.items():
        for size in _BATCH_SIZES:
            command = [servers.MODELS / "peers/serve_infinity.sh", f"{flags} --batch-size {size} --url-prefix /v1"]
            yield f"{engine}, batches of {size}", servers.serve(run, command, calls.Embeddings(workload), variables)
