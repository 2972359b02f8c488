"""Hugging Face models, each through the transformers pipeline of its task. A task here is an `inferry.Model`."""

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
_MAX_ASPECT = 200
#: The shortest and the longest recording. Hours of silence fit in a small file.
_SECONDS = (0.1, 3600)


class Entity(TypedDict):
    label: str
    text: str
    start: int | None
    end: int | None
    score: float


class _Task(Model):
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        positions = getattr(pipeline.model.config, "max_position_embeddings", None) or 0
        if positions > 0 and (tokenizer := pipeline.tokenizer) is not None:  # Not every tokenizer knows the limit.
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)

    def _run(self, rows: list[Any], **options: Any) -> list[Any]:
        """One result a row. Texts that cannot be padded run one by one."""
        tokenizer = getattr(self._pipeline, "tokenizer", None)
        size = len(rows) if tokenizer is None or tokenizer.pad_token_id is not None else 1
        return list(self._pipeline(rows, batch_size=size, **options)) if rows else []

    def _require_short(self, texts: list[str], pairs: list[str] | None = None) -> None:
        """To cut a text short would give an answer about another text."""
        limit = self._pipeline.tokenizer.model_max_length
        for tokens in self._pipeline.tokenizer(texts, pairs, verbose=False)["input_ids"] if texts else ():
            if len(tokens) > limit:
                raise InvalidInput(f"input 'text': expected at most {limit} tokens, got {len(tokens)}")

    def _samples(self, audio: Audio) -> np.ndarray:
        """The pipeline's own call of ffmpeg has no limit, and cannot seek to the index at the end of an MP4."""
        rate, (least, most) = self._pipeline.feature_extractor.sampling_rate, _SECONDS
        source = "-protocol_whitelist cache,pipe -read_ahead_limit -1 -i cache:pipe:0"
        command = f"ffmpeg -loglevel quiet {source} -t {most + 1} -ac 1 -ar {rate} -f f32le pipe:1"
        try:
            decoded = subprocess.run(command.split(), input=audio.data, capture_output=True, check=False).stdout
        except FileNotFoundError:
            raise Unsupported("decoding audio needs ffmpeg, which is not on the server's PATH") from None
        samples = np.frombuffer(decoded, "<f4", len(decoded) // 4)
        if not samples.size:
            raise InvalidInput("input 'audio': ffmpeg cannot decode it")
        if not least <= samples.size / rate <= most:
            raise InvalidInput(f"input 'audio': expected a recording of between {least} and {most} s")
        return samples.copy()


class TextClassification(_Task):
    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5, truncate: bool = False) -> list[list[Concept]]:
        """The likeliest labels of each text."""
        if not truncate:
            self._require_short(text)
        return [_concepts(found) for found in self._run(text, top_k=_positive(top_k), truncation=True)]


class ZeroShotClassification(_Task):
    def predict(self, text: str, labels: list[str], multi_label: bool = False) -> list[Concept]:
        """How well each of the labels suits the text."""
        if not text or not labels:
            raise InvalidInput("expected a text and at least one label")
        self._require_short([text] * len(labels), [f"This example is {label}." for label in labels])  # As it asks.
        found = self._pipeline(text, candidate_labels=labels, multi_label=multi_label)
        return [Concept(label, score) for label, score in zip(found["labels"], found["scores"], strict=True)]


class TokenClassification(_Task):
    @batched(max_size=32)
    def predict(self, text: list[str]) -> list[list[Entity]]:
        """The entities in each text."""
        self._require_short(text)
        return [
            [
                Entity(
                    label=one["entity_group"], text=one["word"], start=one["start"], end=one["end"], score=one["score"]
                )
                for one in found
            ]
            for found in self._run(text, aggregation_strategy="simple")
        ]


class FillMask(_Task):
    @batched(max_size=32)
    def predict(self, text: list[str], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest words for the mask in each text."""
        self._require_short(text)
        mask = self._pipeline.tokenizer.mask_token
        for one in text:
            if one.count(mask) != 1:
                raise InvalidInput(f"input 'text': expected one {mask}, got {one.count(mask)}")
        found = self._run(text, top_k=_positive(top_k))
        return [_concepts(each, "token_str") for each in ([found] if len(text) == 1 else found)]


class FeatureExtraction(_Task):
    @batched(max_size=32)
    def predict(self, text: list[str], truncate: bool = False) -> np.ndarray:
        """The mean of each text's token vectors."""
        if not truncate:
            self._require_short(text)
        if not text:
            return np.empty((0, 0), np.float32)
        tokenizer = self._pipeline.tokenizer
        lengths = map(len, tokenizer(text, truncation=True)["input_ids"])
        tokens = [each[0].float().numpy() for each in self._run(text, truncation=True, return_tensors=True)]
        left = tokenizer.padding_side == "left"
        return np.stack(
            [(each[-n:] if left else each[:n]).mean(axis=0) for each, n in zip(tokens, lengths, strict=True)]
        )


class ImageClassification(_Task):
    @batched(max_size=16)
    def predict(self, image: list[Image], top_k: int = 5) -> list[list[Concept]]:
        """The likeliest labels of each image."""
        return [_concepts(found) for found in self._run([_picture(one) for one in image], top_k=_positive(top_k))]


class ObjectDetection(_Task):
    # Not batched: images are padded to one size, which changes what is found in them.
    def predict(self, image: Image, threshold: float = 0.5) -> list[Region]:
        """The objects in the image."""
        picture, regions = _picture(image), []
        for found in self._pipeline(picture, threshold=threshold):
            box = np.divide([found["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")], picture.size * 2)
            regions.append(Region(tuple(box.clip(0, 1)), _concepts([found])))
        return regions


class SpeechRecognition(_Task):
    def predict(self, audio: Audio) -> str:
        """What is said."""
        options = {"return_timestamps": True} if self._pipeline.type == "seq2seq_whisper" else {}  # For over 30 s.
        return str(self._pipeline(self._samples(audio), **options)["text"])


class AudioClassification(_Task):
    def predict(self, audio: Audio, top_k: int = 5) -> list[Concept]:
        """The likeliest labels of the recording."""
        return _concepts(self._pipeline(self._samples(audio), top_k=_positive(top_k)))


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
#: A folder has no model card on the hub to name its task, so the end of its architecture's name tells.
_HEADS = {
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
    os.environ.setdefault("TQDM_POSITION", "-1")  # Has the hub show a download's progress in a log file too.
    device = torch_device(spec, require("torch", "hf"))
    transformers = require("transformers", "hf")
    source, revision = settings.get("model", spec.file), settings.get("revision")
    try:
        task = settings.get("task") or _task_of(source, revision, transformers)
        task = _ALIASES.get(task, task)
        if task not in _TASKS:
            raise LoadError(f"its task, {show(task)}, needs a model.py; those served as they are: {', '.join(_TASKS)}")
        more = {"dtype": settings["dtype"]} if "dtype" in settings else {}
        pipeline = transformers.pipeline(
            task, source, revision=revision, device=device, trust_remote_code=False, **more
        )
    except OSError as error:
        raise LoadError(f"cannot get {source}: {str(error).strip().splitlines()[0]}") from None
    return PythonRuntime(spec, _TASKS[task](pipeline), source)


def _task_of(source: str, revision: str | None, transformers: Any) -> str:
    if not os.path.isdir(source):  # noqa: PTH112
        with contextlib.suppress(Exception):  # Offline, what was downloaded before must still load.
            if task := require("huggingface_hub", "hf").model_info(source, revision=revision, timeout=30).pipeline_tag:
                return str(task)
    config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    if architecture in transformers.models.auto.modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.values():
        return "audio-classification"  # Most of them are named as the classifiers of text are.
    return next((task for head, task in _HEADS.items() if architecture.endswith(head)), architecture)


def _picture(image: Image) -> Any:
    picture = image.to_pil()
    if max(picture.size) > _MAX_ASPECT * min(picture.size):
        got = f"{picture.width}x{picture.height}"
        raise InvalidInput(f"input 'image': expected one side at most {_MAX_ASPECT} times the other, got {got}")
    return picture


def _concepts(found: list[dict[str, Any]], key: str = "label") -> list[Concept]:
    return [Concept(one[key], one["score"]) for one in found]


def _positive(top_k: int) -> int:
    if top_k < 1:
        raise InvalidInput(f"option 'top_k': expected at least 1, got {top_k}")
    return top_k
