"""The models, what is sent to them, and what must come back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import joblib
import numpy as np
from huggingface_hub import hf_hub_download

from bench import tables, traffic
from bench.models.peers import functions

_WORDS = """
    the a of and to in that for with on after before while because although every some many people city river market
    morning winter train letter garden teacher children history question answer machine company village report price
    said found opened carried remembered explained built changed waited travelled quietly often never early expensive
    small old bright difficult ordinary northern unremarkable thunderstorm photosynthesis refrigerator
"""
#: A call of scikit-learn costs about the same for any number of rows, so it may pay to wait for every client.
_TABULAR_BATCHINGS = [(64, 0), (64, 10), (64, 50)]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    #: One row a request, and the answer to each.
    samples: Sequence
    expected: Sequence
    #: The sizes of batch, and the milliseconds of waiting for one, that the peers try. They also try none.
    batchings: Sequence[tuple[int, int]] = ()
    #: Whether numbers go over HTTP as bytes, and not as JSON.
    binary: bool = False
    #: The datatype of each column by name, for a model that takes one tensor a column. A missing cell is `None`.
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether a turn sends a fixed share of the samples, and not as many as its time allows.
    by_count: bool = False


def tiny(name="tiny"):
    rows = np.random.default_rng(0).random((traffic.REQUESTS, 16), np.float32)
    return Workload(name, rows, rows, [(64, 0), (64, 2)])


def image():
    """The images are overlapping windows on one series of numbers, each 16 numbers further than the last.

    So they all differ and yet take 2 MB, where separate ones would take 12 GB and slow the generator with cache misses.
    """
    size, step = 3 * 224 * 224, 16
    numbers = np.random.default_rng(0).random(size + step * (traffic.REQUESTS - 1), np.float32)
    rows = np.lib.stride_tricks.sliding_window_view(numbers, size)[::step]
    return Workload("image", rows.reshape(-1, 3, 224, 224), rows[:, :1000], [(8, 0)], binary=True)


def forest(folder):
    """Train the forest, and save it in `folder`."""
    model, rows = tables.train_forest(), tables.forest_rows(traffic.REQUESTS)
    joblib.dump(model, folder / "model.joblib")
    return Workload("forest", rows, model.predict(rows), _TABULAR_BATCHINGS)


def pipeline(folder):
    """Train the pipeline, and save it in `folder`."""
    model, frame = tables.train_pipeline(), tables.pipeline_rows(traffic.REQUESTS)
    joblib.dump(model, folder / "model.joblib")
    rows = np.where(frame.isna(), None, frame.to_numpy(object))
    columns = dict.fromkeys(tables.NUMBER_COLUMNS, "FP64") | dict.fromkeys(tables.TEXT_COLUMNS, "BYTES")
    return Workload("pipeline", rows, model.predict(frame), _TABULAR_BATCHINGS, columns=columns)


def sentences():
    """Half of them have 7 to 20 words, and the longest about 60."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(12), 0.8, 192).clip(2, 100).astype(int)
    return [" ".join(random.choice(_WORDS.split(), length)).capitalize() + "." for length in lengths]


def embed(folder):
    """Links the model's files into `folder`."""
    for file in ("tokenizer.json", "onnx/model.onnx"):
        (folder / Path(file).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
    predict, texts = functions.load("embed", folder), sentences()
    return Workload("embed", texts, [predict([each]) for each in texts], [(4, 0), (32, 0)], binary=True, by_count=True)
