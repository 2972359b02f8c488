"""One pipeline, with either handler: `score_in_beam.py HANDLER MODEL INPUT OUTPUT`. The last two are .npy files."""

import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

kind, file, source, target = sys.argv[1:]
if kind == "Inferry":
    from inferry.beam import InferryModelHandler

    handler = InferryModelHandler(str(Path(file).parents[1]), Path(file).parent.name)
else:
    from apache_beam.ml.inference.sklearn_inference import ModelFileType, SklearnModelHandlerNumpy

    handler = SklearnModelHandlerNumpy(file, ModelFileType.JOBLIB)

with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
    (
        pipeline
        | beam.Create([source])
        # Rows given to `Create` are each pickled, which would hide the handlers' difference.
        | "Read" >> beam.FlatMap(lambda path: iter(np.load(path)))
        | RunInference(handler)
        | "Pick" >> beam.Map(lambda result: int(result.inference["predict"] if kind == "Inferry" else result.inference))
        | beam.combiners.ToList()
        | "Write" >> beam.Map(lambda answers: np.save(target, answers))
    )
