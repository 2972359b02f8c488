"""The rows of the report, and what each must reach."""

import operator
from typing import NamedTuple

OURS, UNCHANGED, UNACCELERATED = "Inferry", "Inferry on Triton's files", "Inferry unaccelerated"
V1, KEYED = "Inferry through /v1", "Inferry with an API key"
UNCHANGED_CLASS, DIRECT = "Inferry on the ModelClass", "the model called directly"
MLFLOW = "`mlflow models serve`"
OURS_ON_ONNX, EIGHT_STREAMS, GENERATE = "Inferry on ONNX", "Inferry with 8 streams", "`model.generate`"
SENTENCE_TRANSFORMERS, FASTEMBED, INFINITY = "`SentenceTransformer.encode`", "fastembed", "infinity"
ONNX_RUNTIME, PIPELINE_START = "ONNX Runtime", "pipeline, start"
#: The rows in one call of a model in process.
BATCH_SIZES = (1, 64, 1024)
OTHER_PEERS = ("mosec", "FastAPI", "MLServer")
PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
_TESTS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


def contest_name(workload, clients, protocol):
    return f"{workload}, {clients:,} client{'s' * (clients > 1)}, {PROTOCOLS[protocol]}"


def in_process_name(model, rows):
    return f"{model}, {rows:,} row{'s' * (rows > 1)} a call"


def is_met(target, figure):
    test, bound = target.split()
    return _TESTS[test](figure, float(bound))


class Serving(NamedTuple):
    """A row of the main table. Its targets are of Inferry's rate over a peer's, or for one client, of its latency."""

    workload: str
    clients: int
    protocol: str
    triton: str = ""
    other: str = ""
    #: The peer that `other` is against. By default, the best.
    rival: str = ""
    ours: str = OURS
    note: str = ""
    #: Whether the ratios and their targets say how many times better Inferry did, even for a latency.
    times_better: bool = False

    @property
    def contest(self):
        return contest_name(self.workload, self.clients, self.protocol)

    @property
    def title(self):
        return contest_name(self.workload + self.note, self.clients, self.protocol)

    @property
    def quantity(self):
        return "latency_us" if self.clients == 1 else "rate"


class Measure(NamedTuple):
    """A row of a smaller table."""

    title: str
    contest: str
    quantity: str
    #: The contenders that it is set against. The best counts.
    against: tuple[str, ...] = ()
    #: Targets of the ratio to that, and of the figure itself.
    ratio: str = ""
    figure: str = ""
    ours: str = OURS
    #: Whether the ratio and its target say how many times better Inferry did, even for a time.
    times_better: bool = False


_THEIR_FILE, _THROUGH_V1 = " as Triton's `model.py`", " through `/v1`"
SERVING = [
    Serving("tiny", 64, "http", "≥ 5", "≥ 1.5", rival="mosec"),
    Serving("tiny", 64, "http", "≥ 5", "≥ 1.5", rival="mosec", ours=V1, note=_THROUGH_V1),
    Serving("tiny", 64, "http", "≥ 4.5", ours=KEYED, note=" with an API key"),
    Serving("tiny", 1000, "http"),
    Serving("tiny", 64, "grpc", "≥ 3.5"),
    Serving("tiny", 1, "http", "≤ 0.6"),
    Serving("tiny", 1, "grpc", "≤ 0.7"),
    Serving("tiny", 64, "http", "≥ 2.5", ours=UNCHANGED, note=_THEIR_FILE),
    Serving("tiny", 64, "grpc", "≥ 2", ours=UNCHANGED, note=_THEIR_FILE),
    Serving("image", 8, "http", "≥ 3.5"),
    Serving("image", 8, "grpc", "≥ 1.3"),
    Serving("forest", 64, "http", "≥ 8", times_better=True),
    Serving("forest", 1, "http", "≥ 30", times_better=True),
    Serving("forest", 64, "http", "≥ 1.5", "≥ 1.1", ours=UNACCELERATED, note=" with `accelerate = false`"),
    Serving("pipeline", 64, "http", "≥ 8", times_better=True),
    Serving("pipeline", 64, "http", "≥ 8", ours=V1, note=_THROUGH_V1, times_better=True),
    Serving("pipeline", 1, "http", "≥ 30", times_better=True),
    Serving("embed", 32, "http", "≥ 1.1", "≥ 1.1"),
    Serving("tokens", 100, "http", "≥ 2"),
    Serving("tokens", 100, "grpc", "≥ 2"),
]

_TRITON, _CLIENT, _LIBRARY, _SDK = ("Triton",), ("tritonclient",), ("the library's server",), ("the SDK's server",)
_ONE = ("one model",)
_PANDAS, _PYARROW = ("a script with pandas",), ("a script with pyarrow",)
_IN_PROCESS = [in_process_name(model, rows) for model in ("forest", "pipeline") for rows in BATCH_SIZES]
TABLES = {
    "In process": [Measure(name, name, "us", (ONNX_RUNTIME,), "≥ 2", times_better=True) for name in _IN_PROCESS],
    "Costs": [
        Measure("Start to first answer", "start", "seconds", _TRITON, figure="< 1"),
        Measure("Idle memory", "start", "mb", _TRITON, figure="< 90"),
        Measure("Start to first answer of the pipeline", PIPELINE_START, "seconds", (UNACCELERATED,)),
        Measure("That start, minus the same with `accelerate = false`", PIPELINE_START, "extra_seconds", figure="≤ 1"),
        Measure("The client's processor time a call, HTTP", "client, http", "us", _CLIENT, "≤ 1"),
        Measure("The client's processor time a call, gRPC", "client, grpc", "us", _CLIENT, "≤ 1"),
        Measure("embed, against no server", contest_name("embed", 32, "http"), "rate", (DIRECT,), "≥ 0.9"),
        Measure(
            "tiny, with `/metrics` read each second", "metrics", "rate", ("no counting",), "> 0.95", ours="scraped"
        ),
        Measure("The slowest of 100 streams, as a share of their mean", "streams", "share", figure="> 0.5"),
        Measure("Memory taken by a reader that stops", "streams", "mb", figure="< 5"),
    ],
    "Scaling": [
        Measure("50 models, start until all answer", "models", "seconds", _ONE, ours="50 models"),
        Measure("50 models, memory a model", "models", "mb_each", _ONE, ours="50 models"),
        Measure("50 models, the rate of one", "models", "rate", _ONE, ours="50 models"),
        Measure("Two workers, bound by the CPU", "workers", "rate", ("one worker",), ours="two workers"),
    ],
    "1,000 small forests, on demand": [
        Measure("Start until ready", "fleet, start", "seconds", figure="< 2"),
        Measure("Memory for each further model, beyond its file's size", "fleet, start", "mb_each", figure="< 1"),
        Measure("First answer of a cold model, median", "fleet, cold", "ms", figure="< 50"),
        Measure("The same, p99", "fleet, cold, p99", "ms"),
        Measure("Rate over 100 loaded models, 64 clients", "fleet", "rate", _ONE, "> 0.5", ours="100 models"),
        Measure(
            "A look-up among 10,000 models", "fleet, look-up", "us", ("1,000 models",), "< 1.25", ours="10,000 models"
        ),
    ],
    "Files and Beam": [
        Measure("`inferry batch`, a million pipeline rows", "batch", "seconds", _PANDAS, "≥ 1.5", times_better=True),
        Measure("The same, against pyarrow", "batch", "seconds", _PYARROW, times_better=True),
        Measure("Its peak memory", "batch", "mb", ("100,000 rows",), "≤ 1.1"),
        Measure("`InferryModelHandler`, 200,000 rows", "beam", "seconds", ("Beam's own handler",), "≤ 1.25"),
    ],
    "The pipeline saved with MLflow": [
        Measure("1 client", contest_name("mlflow", 1, "http"), "latency_us", (MLFLOW,), "≥ 20", times_better=True),
        Measure("64 clients", contest_name("mlflow", 64, "http"), "rate", (MLFLOW,), "≥ 100", times_better=True),
    ],
    "Text models": [
        Measure("Tokens a second, 8 streams", "generation", "rate", (OURS,), "≥ 3", ours=EIGHT_STREAMS),
        Measure("Tokens a second, 1 stream", "generation", "rate", (GENERATE,), "≥ 0.95"),
        *(
            Measure(f"Embeddings a second, {files}", "embeddings", "rate", (other,), target, ours=ours)
            for files, ours in (("with an ONNX file", OURS_ON_ONNX), ("with PyTorch weights only", OURS))
            for other, target in ((SENTENCE_TRANSFORMERS, "≥ 1.5"), (FASTEMBED, "≥ 1.1"), (INFINITY, "≥ 2"))
        ),
    ],
    "GraphPipe and Clarifai": [
        Measure("GraphPipe, 77 MB, on the wire", "graphpipe, on_the_wire", "ms", _LIBRARY, "≤ 0.5"),
        Measure(
            "GraphPipe, 77 MB, with the `graphpipe` client's own work", "graphpipe, with_the_client", "ms", _LIBRARY
        ),
        Measure("Clarifai predict, 32 clients", "clarifai", "rate", _SDK, "≥ 3"),
        Measure(
            "Clarifai predict, 32 clients, the same `ModelClass` file", "clarifai", "rate", _SDK, ours=UNCHANGED_CLASS
        ),
    ],
}
