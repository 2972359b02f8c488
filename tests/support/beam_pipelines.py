"""Runs real pipelines, and brings back what they made. As a program, it runs the one that its arguments name."""

import functools
import pickle
import sys
import tempfile
import uuid
from pathlib import Path

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions

from inferry.beam import InferryModelHandler


def run(build, mode="in_memory"):
    """What is in the collection that `build(pipeline)` gives, or in each of several, in no set order."""

    def keep(batch, folder):  # Nested, so that it is pickled whole: other processes cannot import this module.
        (folder / uuid.uuid4().hex).write_bytes(pickle.dumps(batch))

    options = PipelineOptions([], direct_running_mode=mode, direct_num_workers=1 if mode == "in_memory" else 2)
    with tempfile.TemporaryDirectory() as scratch:
        with beam.Pipeline("FnApiRunner", options) as pipeline:  # The default one tries to download Prism.
            made = build(pipeline)
            folders = []
            for number, each in enumerate(made if type(made) is tuple else [made]):
                folders.append(folder := Path(tempfile.mkdtemp(dir=scratch)))
                each | f"Batch {number}" >> beam.BatchElements(1000) | f"Keep {number}" >> beam.Map(keep, folder)
        kept = [[each for file in folder.iterdir() for each in pickle.loads(file.read_bytes())] for folder in folders]
    return kept if type(made) is tuple else kept[0]


def through(transform, elements, mode="in_memory"):
    create = functools.partial(beam.Create, reshuffle=mode != "in_memory")
    return run(lambda pipeline: pipeline | create(elements) | transform, mode)


if __name__ == "__main__":
    repository, mode, sharing, word = sys.argv[1:]
    handler = InferryModelHandler(repository, "m", large_model=sharing == "shared")
    print({result.inference["output"] for result in through(RunInference(handler), [word] * 20, mode)})
