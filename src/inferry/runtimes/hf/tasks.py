"""Chooses a model's task from its files alone, so that the choice is the same with and without the hub."""

from typing import Any

from inferry.runtimes.hf.files import ModelFiles

EMBEDDING, RANKING = "feature-extraction", "text-ranking"
GENERATION, SEQ2SEQ = "text-generation", "text2text-generation"
#: By task, the module that serves it.
MODULES = {
    **dict.fromkeys((GENERATION, SEQ2SEQ), "generation"),
    **dict.fromkeys((EMBEDDING, RANKING), "embeddings"),
    **dict.fromkeys(("automatic-speech-recognition", "audio-classification"), "audio"),
    **dict.fromkeys(("text-classification", "zero-shot-classification", "token-classification"), "pipelines"),
    **dict.fromkeys(("fill-mask", "image-classification", "object-detection"), "pipelines"),
}
_ALIASES = {"sentiment-analysis": "text-classification", "sentence-similarity": EMBEDDING}
_ALIASES |= {"translation": SEQ2SEQ, "summarization": SEQ2SEQ}
_TASK_BY_SUFFIX = {
    **{"ForCausalLM": GENERATION, "LMHeadModel": GENERATION, "ForMaskedLM": "fill-mask"},
    **{"ForSequenceClassification": "text-classification", "ForTokenClassification": "token-classification"},
    **{"ForImageClassification": "image-classification", "ForObjectDetection": "object-detection"},
    **{"ForCTC": "automatic-speech-recognition", "WhisperForConditionalGeneration": "automatic-speech-recognition"},
    **{"ForAudioClassification": "audio-classification", "MTModel": SEQ2SEQ, "Model": EMBEDDING},
}
#: By the `model_type` that sentence-transformers saves. Its other kinds of model are not served.
_TASK_BY_MODEL_TYPE = {"SentenceTransformer": EMBEDDING, "CrossEncoder": RANKING}


def task_of(files: ModelFiles, given: str | None) -> str:
    """The user's choice comes first, then sentence-transformers' files, the model card, and the architecture."""
    config, has_modules = files.json("config.json"), files.path("modules.json") is not None
    if not config and not has_modules:
        reason = "is not in the cache, and the hub cannot be reached" if files.unknown else "does not exist"
        raise OSError(f"its config.json {reason}")
    if given:
        task = given
    elif has_modules:
        kind = files.json("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        task = _TASK_BY_MODEL_TYPE.get(kind, kind)
    elif "sbert_ce_default_activation_function" in config or "sentence_transformers" in config:
        task = RANKING
    else:
        task = str(files.card.get("pipeline_tag") or _task_of_architecture(config, files))
    task = _ALIASES.get(task, task)
    if task in (GENERATION, SEQ2SEQ):  # The hub gives both kinds of model the same tags.
        return SEQ2SEQ if _is_encoder_decoder(config) else GENERATION
    return task


def _task_of_architecture(config: dict[str, Any], files: ModelFiles) -> str:
    architecture = str((config.get("architectures") or [""])[0])
    task = next((task for suffix, task in _TASK_BY_SUFFIX.items() if architecture.endswith(suffix)), architecture)
    if task == "text-classification" and "sampling_rate" in files.json("preprocessor_config.json"):
        return "audio-classification"  # Most audio classifiers have the same suffix as text classifiers.
    is_text = task == architecture and _is_encoder_decoder(config) and not files.path("preprocessor_config.json")
    return SEQ2SEQ if is_text and architecture.endswith("ForConditionalGeneration") else task


def _is_encoder_decoder(config: dict[str, Any]) -> bool:
    architecture = str((config.get("architectures") or [""])[0])
    return bool(config.get("is_encoder_decoder", architecture.endswith(("ForConditionalGeneration", "MTModel"))))
