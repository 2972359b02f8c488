"""The tasks `automatic-speech-recognition` and `audio-classification`."""

import subprocess
from typing import Any, TypedDict

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from inferry.core.concepts import Concept
from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.media import Audio
from inferry.core.settings import ModelSpec
from inferry.runtimes.base import Runtime, with_default_outputs
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.pipelines import PipelineTask, check_top_k, concepts_of, serve_pipeline
from inferry.runtimes.hf.settings import HubSettings

#: The shortest and the longest recording that is accepted. Hours of silence fit in a small file.
_DURATION_RANGE_S = (0.1, 3600)


class Span(TypedDict):
    """Some words, with their start and end in seconds."""

    text: str
    start: float
    end: float


class Transcript(TypedDict):
    """What is said in a recording."""

    output: str
    language: str | None
    duration: float
    segments: list[Span]
    words: list[Span]


class SpeechRecognition(PipelineTask):
    """The `automatic-speech-recognition` task."""

    def predict(self, audio: Audio, language: str | None = None, word_timestamps: bool = False) -> Transcript:
        """What is said. A Whisper model detects the language unless it is given, as a code such as de."""
        pipeline, is_whisper = self._pipeline, self._pipeline.type == "seq2seq_whisper"
        options = self._language_options(language)
        samples = _decode(audio, pipeline)
        if word_timestamps and not (is_whisper or pipeline.type.startswith("ctc")):
            raise InvalidInput("option 'word_timestamps': this model gives none")
        duration = len(samples) / pipeline.feature_extractor.sampling_rate
        # Whisper needs timestamps for a recording of over 30 s.
        found = pipeline(
            samples, **options, **({"return_timestamps": True, "return_language": True} if is_whisper else {})
        )
        words = pipeline(samples, **options, return_timestamps="word")["chunks"] if word_timestamps else []
        chunks = found.get("chunks") or [{"text": found["text"], "timestamp": (0, duration)}]
        return Transcript(
            output=found["text"],
            language=chunks[0].get("language") or language,
            duration=duration,
            segments=_spans(chunks, duration),
            words=_spans(words, duration),
        )

    def _language_options(self, language: str | None) -> dict[str, Any]:
        if language is None:
            return {}
        is_whisper = self._pipeline.type == "seq2seq_whisper"
        known = getattr(self._pipeline.model.generation_config, "lang_to_id", {}) if is_whisper else {}
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())  # A response has the language's name.
        if f"<|{code}|>" in known:
            return {"generate_kwargs": {"language": code, "task": "transcribe"}}
        if is_whisper and not known and code == "en":
            return {}
        expected = "a code such as en or de" if known else "none, since the model has only its own language"
        raise InvalidInput(f"option 'language': expected {expected}, got {show(language)}")


class AudioClassification(PipelineTask):
    """The `audio-classification` task."""

    def predict(self, audio: Audio, top_k: int = 5) -> list[Concept]:
        """The likeliest labels of the recording."""
        return concepts_of(self._pipeline(_decode(audio, self._pipeline), top_k=check_top_k(top_k)))


def load(spec: ModelSpec, settings: HubSettings, files: ModelFiles, task: str) -> Runtime:
    kind = AudioClassification if task == "audio-classification" else SpeechRecognition
    runtime = serve_pipeline(spec, settings, files, task, kind)
    runtime.description = with_default_outputs(runtime.description, ["output"])
    return runtime


def _spans(chunks: list[dict[str, Any]], duration: float) -> list[Span]:
    """Whisper gives no end to a chunk that the recording cuts off."""
    times = [
        [min(duration if time is None else float(time), duration) for time in each["timestamp"]] for each in chunks
    ]
    return [Span(text=each["text"], start=start, end=end) for each, (start, end) in zip(chunks, times, strict=True)]


def _decode(audio: Audio, pipeline: Any) -> np.ndarray:
    """Run ffmpeg directly. The pipeline's own call has no limit, and cannot seek to an MP4's final index."""
    rate, (shortest, longest) = pipeline.feature_extractor.sampling_rate, _DURATION_RANGE_S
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
