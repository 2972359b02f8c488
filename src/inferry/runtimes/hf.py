"""Serves Hugging Face models through the transformers pipeline of their task. Each task is an `inferry.Model`."""

import contextlib
import os
import subprocess
from typing import Any, TypedDict

import numpy as np

from inferry.authoring.markers import batched
from inferry.authoring.model import Model
from inferry.core.concepts import Concept, Region
from inferry.core.errors import InvalidInput, LoadError, Unsupported, show, suggest
from inferry.core.media import Audio, Image
from inferry.core.settings import ModelSpec
from inferry.runtimes.base import Runtime, require
from inferry.runtimes.hf_generation import TextGeneration
from inferry.runtimes.python import PythonRuntime
from inferry.runtimes.torch import torch_device

_SETTINGS = ("model", "revision", "task", "dtype")
#: Most processors scale an image's shorter side up, so a thin strip would fill the memory.
_MAX_ASPECT_RATIO = 200
#: The shortest and the longest recording that is accepted. Hours of silence fit in a small file.
_DURATION_RANGE_S = (0.1, 3600)


class Entity(TypedDict):
    """A named entity that was found in a text."""

    label: str
    text: str
    start: int | None
    end: int | None
    score: float


class _Task(Model):
    """The base of the tasks that run a transformers pipeline."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        positions = getattr(pipeline.model.config, "max_position_embeddings", None) or 0
        if positions > 0 and (tokenizer := pipeline.tokenizer) is not None:  # Not every tokenizer knows the limit.
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)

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

    def _decode_audio(self, audio: Audio) -> np.ndarray:
        """Run ffmpeg directly. The pipeline's own call has no limit, and cannot seek to an MP4's final index."""
        rate, (shortest, longest) = self._pipeline.feature_extractor.sampling_rate, _DURATION_RANGE_S
        source = "-protocol_whitelist cache,pipe -read_ahead_limit -1 -i cache:pipe:0"
        command = f"ffmpeg -loglevel quiet {source} -t {longest + 1} -ac 1 -ar {rate} -f f32le pipe:1"
        try:
            decoded = subprocess.run(command.split(), input=audio.data, capture_output=True, check=False).stdout
        except FileNotFoundError:
            raise Unsupported("decoding audio needs ffmpeg, which is not on the server's PATH") from None
        samples = np.frombuffer(decoded, "<f4", len(decoded) // 4)
        if not samples.size:
            raise InvalidInput("input 'audio': ffmpeg cannot decode it")
        if not shortest <= samples.size / rate <= longest:
            raise InvalidInput(f"input 'audio': expected a recording of between {shortest} and {longest} s")
        return samples.copy()


class TextClassification(_Task):
    """The `text-classification` task."""

    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5, truncate: bool = False) -> list[list[Concept]]:
        """The likeliest labels of each text."""
        if not truncate:
            self._check_token_limit(text)
        return [_concepts(found) for found in self._run(text, top_k=_positive(top_k), truncation=True)]


class ZeroShotClassification(_Task):
    """The `zero-shot-classification` task."""

    def predict(self, text: str, labels: list[str], multi_label: bool = False) -> list[Concept]:
        """How well each of the labels suits the text."""
        if not text or not labels:
            raise InvalidInput("expected a text and at least one label")
        hypotheses = [f"This example is {label}." for label in labels]  # The pipeline uses the same template.
        self._check_token_limit([text] * len(labels), hypotheses)
        found = self._pipeline(text, candidate_labels=labels, multi_label=multi_label)
        return [Concept(label, score) for label, score in zip(found["labels"], found["scores"], strict=True)]


class TokenClassification(_Task):
    """The `token-classification` task."""

    @batched(max_size=32)
    def predict(self, text: list[str]) -> list[list[Entity]]:
        """The entities in each text."""
        self._check_token_limit(text)
        return [
            [
                Entity(
                    label=one["entity_group"], text=one["word"], start=one["start"], end=one["end"], score=one["score"]
                )
                for one in entities
            ]
            for entities in self._run(text, aggregation_strategy="simple")
        ]


class FillMask(_Task):
    """The `fill-mask` task."""

    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest words for the mask in each text."""
        self._check_token_limit(text)
        mask = self._pipeline.tokenizer.mask_token
        for one in text:
            if one.count(mask) != 1:
                raise InvalidInput(f"input 'text': expected one {mask}, got {one.count(mask)}")
        found = self._run(text, top_k=_positive(top_k))
        return [_concepts(each, "token_str") for each in ([found] if len(text) == 1 else found)]


class FeatureExtraction(_Task):
    """The `feature-extraction` task."""

    @batched(max_size=32)
    def predict(self, text: list[str], truncate: bool = False) -> np.ndarray:
        """The mean of each text's token vectors."""
        if not truncate:
            self._check_token_limit(text)
        if not text:
            return np.empty((0, 0), np.float32)
        tokenizer = self._pipeline.tokenizer
        lengths = map(len, tokenizer(text, truncation=True)["input_ids"])
        tokens = [each[0].float().numpy() for each in self._run(text, truncation=True, return_tensors=True)]
        left = tokenizer.padding_side == "left"
        unpadded = [each[-n:] if left else each[:n] for each, n in zip(tokens, lengths, strict=True)]
        return np.stack([each.mean(axis=0) for each in unpadded])


class ImageClassification(_Task):
    """The `image-classification` task."""

    @batched(max_size=16)
    def predict(self, image: list[Image], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest labels of each image."""
        return [_concepts(found) for found in self._run([_decode_image(one) for one in image], top_k=_positive(top_k))]


class ObjectDetection(_Task):
    """The `object-detection` task. It is not batched, because padding images to one size changes the detections."""

    def predict(self, image: Image, threshold: float = 0.5) -> list[Region]:
        """The objects in the image."""
        picture, regions = _decode_image(image), []
        for found in self._pipeline(picture, threshold=threshold):
            box = np.divide([found["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")], picture.size * 2)
            regions.append(Region(tuple(box.clip(0, 1)), _concepts([found])))
        return regions


class SpeechRecognition(_Task):
    """The `automatic-speech-recognition` task."""

    def predict(self, audio: Audio) -> str:
        """What is said."""
        # Whisper needs timestamps for a recording of over 30 s.
        options = {"return_timestamps": True} if self._pipeline.type == "seq2seq_whisper" else {}
        return str(self._pipeline(self._decode_audio(audio), **options)["text"])


class AudioClassification(_Task):
    """The `audio-classification` task."""

    def predict(self, audio: Audio, top_k: int = 5) -> list[Concept]:
        """The likeliest labels of the recording."""
        return _concepts(self._pipeline(self._decode_audio(audio), top_k=_positive(top_k)))


_TASKS: dict[str, Any] = {
    "text-generation": TextGeneration,
    "text-classification": TextClassification,
    "zero-shot-classification": ZeroShotClassification,
    "token-classification": TokenClassification,
    "fill-mask": FillMask,
    "feature-extraction": FeatureExtraction,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
    "automatic-speech-recognition": SpeechRecognition,
    "audio-classification": AudioClassification,
}
_ALIASES = {"sentiment-analysis": "text-classification", "sentence-similarity": "feature-extraction"}
#: A local folder has no model card on the hub to name its task, so the suffix of its architecture's name decides.
_TASK_BY_SUFFIX = {
    **{"ForCausalLM": "text-generation", "LMHeadModel": "text-generation", "ForMaskedLM": "fill-mask"},
    **{"ForSequenceClassification": "text-classification", "ForTokenClassification": "token-classification"},
    **{"ForImageClassification": "image-classification", "ForObjectDetection": "object-detection"},
    **{"ForCTC": "automatic-speech-recognition", "WhisperForConditionalGeneration": "automatic-speech-recognition"},
    **{"Model": "feature-extraction"},
}


def load(spec: ModelSpec) -> Runtime:
    settings = spec.settings.settings
    for key in settings.keys() - _SETTINGS:
        raise LoadError(f"unknown setting {show(key)}; {suggest(key, _SETTINGS)}")
    os.environ.setdefault("TQDM_POSITION", "-1")  # This makes the hub show download progress in a log file too.
    device = torch_device(spec, require("torch", "hf"))
    transformers = require("transformers", "hf")
    source, revision = settings.get("model", spec.file), settings.get("revision")
    try:
        task = settings.get("task") or _task_of(source, revision, transformers)
        task = _ALIASES.get(task, task)
        if task not in _TASKS:
            raise LoadError(f"its task, {show(task)}, needs a model.py; those served as they are: {', '.join(_TASKS)}")
        options = {"dtype": settings["dtype"]} if "dtype" in settings else {}
        pipeline = transformers.pipeline(
            task, source, revision=revision, device=device, trust_remote_code=False, **options
        )
    except OSError as error:
        raise LoadError(f"cannot get {source}: {str(error).strip().splitlines()[0]}") from None
    return PythonRuntime(spec, _TASKS[task](pipeline), source)


def _task_of(source: str, revision: str | None, transformers: Any) -> str:
    if not os.path.isdir(source):  # noqa: PTH112
        with contextlib.suppress(Exception):  # A model that was downloaded earlier must still load offline.
            if task := require("huggingface_hub", "hf").model_info(source, revision=revision, timeout=30).pipeline_tag:
                return str(task)
    config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    if architecture in transformers.models.auto.modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.values():
        return "audio-classification"  # Most audio classifiers have the same suffix as text classifiers.
    return next((task for suffix, task in _TASK_BY_SUFFIX.items() if architecture.endswith(suffix)), architecture)


def _decode_image(image: Image) -> Any:
    picture = image.to_pil()
    if max(picture.size) > _MAX_ASPECT_RATIO * min(picture.size):
        got = f"{picture.width}x{picture.height}"
        raise InvalidInput(f"input 'image': expected one side at most {_MAX_ASPECT_RATIO} times the other, got {got}")
    return picture


def _concepts(found: list[dict[str, Any]], key: str = "label") -> list[Concept]:
    return [Concept(one[key], one["score"]) for one in found]


def _positive(top_k: int) -> int:
    if top_k < 1:
        raise InvalidInput(f"option 'top_k': expected at least 1, got {top_k}")
    return top_k
