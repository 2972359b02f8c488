"""The tasks that run a transformers pipeline on texts or images. Each task is an `inferry.Model`."""

from typing import Any, TypedDict

import numpy as np
import torch
import transformers

from inferry.authoring.markers import batched
from inferry.authoring.model import Model
from inferry.core.concepts import Concept, Region
from inferry.core.errors import InvalidInput
from inferry.core.media import Image
from inferry.core.settings import ModelSpec
from inferry.runtimes.base import Runtime
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.settings import HubSettings
from inferry.runtimes.hf.torch_models import dtype_for, token_limit
from inferry.runtimes.python import PythonRuntime
from inferry.runtimes.torch import torch_device

#: Most processors scale an image's shorter side up, so a thin strip would fill the memory.
_MAX_ASPECT_RATIO = 200


class Entity(TypedDict):
    """A named entity that was found in a text."""

    label: str
    text: str
    start: int
    end: int
    score: float


class PipelineTask(Model):
    """The base of the tasks that run a transformers pipeline."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        if (tokenizer := pipeline.tokenizer) is not None:  # Not every tokenizer knows the limit.
            tokenizer.model_max_length = token_limit(pipeline.model, tokenizer)

    def _run(self, rows: list[Any], **options: Any) -> list[Any]:
        """Return one result for each row. Texts run one by one if the tokenizer cannot pad them."""
        tokenizer = getattr(self._pipeline, "tokenizer", None)
        size = len(rows) if tokenizer is None or tokenizer.pad_token_id is not None else 1
        return list(self._pipeline(rows, batch_size=size, **options)) if rows else []

    def _check_token_limit(self, texts: list[str], pairs: list[str] | None = None) -> None:
        """Reject a text that is too long, since truncating it would give the result for a different text."""
        limit = self._pipeline.tokenizer.model_max_length
        for tokens in self._pipeline.tokenizer(texts, pairs, verbose=False)["input_ids"] if texts else ():
            if len(tokens) > limit:
                raise InvalidInput(f"input 'text': expected at most {limit} tokens, got {len(tokens)}")


class TextClassification(PipelineTask):
    """The `text-classification` task."""

    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5, truncate: bool = False) -> list[list[Concept]]:
        """The likeliest labels of each text."""
        if not truncate:
            self._check_token_limit(text)
        return [concepts_of(found) for found in self._run(text, top_k=check_top_k(top_k), truncation=True)]


class ZeroShotClassification(PipelineTask):
    """The `zero-shot-classification` task."""

    def predict(self, text: str, labels: list[str], multi_label: bool = False) -> list[Concept]:
        """How well each of the labels suits the text."""
        if not text or not labels:
            raise InvalidInput("expected a text and at least one label")
        hypotheses = [f"This example is {label}." for label in labels]  # The pipeline uses the same template.
        self._check_token_limit([text] * len(labels), hypotheses)
        found = self._pipeline(text, candidate_labels=labels, multi_label=multi_label)
        return [Concept(label, score) for label, score in zip(found["labels"], found["scores"], strict=True)]


class TokenClassification(PipelineTask):
    """The `token-classification` task."""

    @batched(max_size=32)
    def predict(self, text: list[str]) -> list[list[Entity]]:
        """The entities in each text."""
        self._check_token_limit(text)
        # The first piece of each word decides its label, so that an entity is always made of whole words.
        found = self._run(text, aggregation_strategy="first")
        return [
            [
                Entity(
                    label=it["entity_group"],
                    text=one[it["start"] : it["end"]],
                    start=it["start"],
                    end=it["end"],
                    score=it["score"],
                )
                for it in entities
            ]
            for one, entities in zip(text, found, strict=True)
        ]


class FillMask(PipelineTask):
    """The `fill-mask` task."""

    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest words for the mask in each text."""
        self._check_token_limit(text)
        mask = self._pipeline.tokenizer.mask_token
        for one in text:
            if one.count(mask) != 1:
                raise InvalidInput(f"input 'text': expected one {mask}, got {one.count(mask)}")
        found = self._run(text, top_k=check_top_k(top_k))
        return [concepts_of(each, "token_str") for each in ([found] if len(text) == 1 else found)]


class ImageClassification(PipelineTask):
    """The `image-classification` task."""

    @batched(max_size=16)
    def predict(self, image: list[Image], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest labels of each image."""
        return [
            concepts_of(found) for found in self._run([_decode_image(one) for one in image], top_k=check_top_k(top_k))
        ]


class ObjectDetection(PipelineTask):
    """The `object-detection` task. It is not batched, because padding images to one size changes the detections."""

    def predict(self, image: Image, threshold: float = 0.5) -> list[Region]:
        """The objects in the image."""
        picture, regions = _decode_image(image), []
        for found in self._pipeline(picture, threshold=threshold):
            box = np.divide([found["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")], picture.size * 2)
            regions.append(Region(tuple(box.clip(0, 1)), concepts_of([found])))
        return regions


_TASKS: dict[str, type[PipelineTask]] = {
    "text-classification": TextClassification,
    "zero-shot-classification": ZeroShotClassification,
    "token-classification": TokenClassification,
    "fill-mask": FillMask,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
}


def load(spec: ModelSpec, settings: HubSettings, files: ModelFiles, task: str) -> Runtime:
    return serve_pipeline(spec, settings, files, task, _TASKS[task])


def serve_pipeline(
    spec: ModelSpec, settings: HubSettings, files: ModelFiles, task: Any, kind: type[PipelineTask]
) -> PythonRuntime:
    device = torch_device(spec, torch)
    options = {"revision": files.revision, "dtype": dtype_for(device, settings), "trust_remote_code": False}
    return PythonRuntime(spec, kind(transformers.pipeline(task, files.source, device=device, **options)), files.source)


def _decode_image(image: Image) -> Any:
    picture = image.to_pil()
    if max(picture.size) > _MAX_ASPECT_RATIO * min(picture.size):
        got = f"{picture.width}x{picture.height}"
        raise InvalidInput(f"input 'image': expected one side at most {_MAX_ASPECT_RATIO} times the other, got {got}")
    return picture


def concepts_of(found: list[dict[str, Any]], key: str = "label") -> list[Concept]:
    return [Concept(one[key], one["score"]) for one in found]


def check_top_k(top_k: int) -> int:
    if top_k < 1:
        raise InvalidInput(f"option 'top_k': expected at least 1, got {top_k}")
    return top_k
