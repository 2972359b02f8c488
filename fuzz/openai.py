"""The bodies of OpenAI's routes, and the search for stop sequences."""

from fuzz.registry import target
from inferry.core.signature import Description, Field, Option, Signature
from inferry.protocols.openai import completions, embeddings, parameters, rerank, transcriptions
from inferry.protocols.openai.choices import StopFinder


def _text(name, **more):
    return Field(name, "text", "BYTES", (-1,), **more)


def _description(inputs, output):
    options = (Option("max_tokens", "int", None, nullable=True), Option("language", "str", ""))
    return Description("python", {"predict": Signature("predict", inputs, (output,), options, 8)})


_MESSAGES = Field("messages", "json", "BYTES", (-1,), optional=True, replaces="prompt")
_GENERATOR = _description((_text("prompt"), _MESSAGES), _text("output"))
_EMBEDDER = _description((_text("text"),), Field("output", "tensor", "FP32", (-1, -1)))
_RANKER = _description((_text("query"), _text("document")), Field("output", "scalar", "FP32", (-1,)))
_TRANSCRIBER = _description((Field("audio", "audio", "BYTES", (-1,)),), _text("output"))


@target(b'{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "stop": ["b"], "n": 1}')
def openai_chat(data):
    completions.for_chat(parameters.decode(data), _GENERATOR)


@target(b'{"prompt": ["a", "b"], "max_tokens": 3, "stream": true, "stream_options": {"include_usage": true}}')
def openai_completion(data):
    completions.for_text(parameters.decode(data), _GENERATOR)


@target(b'{"input": ["a", "b"], "encoding_format": "base64", "dimensions": 2}')
def openai_embeddings(data):
    embeddings.to_request(parameters.decode(data), _EMBEDDER)


@target(b'{"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": true}')
def openai_rerank(data):
    rerank.to_request(parameters.decode(data), _RANKER)


@target(
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\nRIFF\r\n'
    b'--b\r\nContent-Disposition: form-data; name="language"\r\n\r\nen\r\n--b--\r\n'
)
def openai_transcription(data):
    transcriptions.to_request(transcriptions.decode(data, b"multipart/form-data; boundary=b"), _TRANSCRIBER)


@target(b"END|the E|N|D of it", b"aab|a|a|a|b", refusals=())
def openai_stop(data):
    """However a text is cut into pieces, it must end where the whole text first has the stop sequence."""
    stop, *pieces = data.decode("latin-1").split("|")
    finder, text = StopFinder([stop] if stop else []), ""
    for piece in pieces:
        text += "" if finder.has_stopped else finder.add(piece)
    assert text + finder.held == ("".join(pieces).partition(stop)[0] if stop else "".join(pieces))
