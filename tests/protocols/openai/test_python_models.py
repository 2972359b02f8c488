"""OpenAI's routes on Python models, through the unmodified `openai` package."""

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.openai_client import connect
from support.server import serve, write_files

from inferry.protocols.openai.choices import StopFinder

MODELS = {
    "vector.py": "def predict(text: str) -> list[float]:\n    return [len(text), 4.0, 1.0]",
    "score.py": "def predict(query: str, passage: str) -> float:\n    return len(set(query) & set(passage))",
    "echo.py": """
        from collections.abc import Iterator

        def generate(messages: list[dict[str, str]], temperature: float = 0) -> Iterator[str]:
            for each in messages:
                if each["content"] == "fail":
                    raise ValueError("it has failed")
                yield f"{each['role']}:{each['content']};"
            yield str(temperature)
    """,
    "shout.py": "def predict(prompt: str) -> str:\n    return prompt.upper()",
    "ears.py": "import inferry\ndef predict(sound: inferry.Audio) -> str:\n    return str(len(sound.data))",
    "keys.toml": '[team]\nkey = "team-key-0123456789"\nmodels = ["shout"]',
}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    with serve(folder, "--keys-file", folder / "keys.toml", env={"INFERRY_API_KEY": "secret"}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server, "secret") as client:
        yield client


def post(server, path, body):
    return server.post(path, body, {"Authorization": "Bearer secret"})


def test_a_model_whose_signature_fits_gets_each_route(server, client):
    assert [
        each.embedding for each in client.embeddings.create(model="vector", input=["abc", ""], dimensions=2).data
    ] == [[3, 4], [0, 4]]
    ranked = post(
        server, "/v1/rerank", {"model": "score", "query": "abc", "documents": ["x", {"text": "cab"}, "a"], "top_n": 2}
    )
    assert ranked.json["results"] == [{"index": 1, "relevance_score": 3}, {"index": 2, "relevance_score": 1}]
    assert client.completions.create(model="shout", prompt="a").choices[0].text == "A"
    assert client.chat.completions.create(model="shout", messages=HELLO).choices[0].message.content == "HELLO"
    assert client.audio.transcriptions.create(model="ears", file=b"RIFF\0\0\0\0WAVE", response_format="text") == "12\n"


def test_a_response_can_be_sent_back_as_a_turn_and_neutral_parameters_are_accepted(client):
    first = client.chat.completions.create(model="echo", messages=HELLO, n=1, top_p=1, presence_penalty=0, user="me")
    turns = [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, first.choices[0].message.model_dump()]
    with client.chat.completions.stream(model="echo", messages=turns, temperature=0.5) as stream:
        assert stream.get_final_completion().choices[0].message.content == "system:a;assistant:user:hello;0;0.5"


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2},
        {"seed": 1},
        {"logprobs": True},
        {"frequency_penalty": 0.5},
        {"max_completion_tokens": 5},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
        {"messages": [{"role": "tool", "content": "a", "tool_call_id": "1"}]},
        {"messages": []},
        {"stop": ""},
        {"model": "vector"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_parameter_that_is_not_supported_is_a_400_that_names_it(client, options):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**{"model": "echo", "messages": HELLO} | options)
    assert (raised.value.param, raised.value.type) == (*options, "invalid_request_error")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, "calls of tools and their results are not supported"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "only text is supported"),
        ({"role": "user", "content": [{"type": "text"}]}, "needs the key 'text'"),
        ({"role": "user", "content": "a", "name": "Ada"}, "name is not supported"),
        ({"role": "user"}, "each message needs content"),
    ],
)
def test_a_message_that_is_not_only_text_is_refused_with_the_reason(client, message, cause):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="echo", messages=[message])
    assert cause in raised.value.body["message"]


def test_other_mistakes_are_explained(server, client):
    pictured = {"model": "score", "query": "a", "documents": [{"text": "a", "image": "b"}]}
    assert "an image is not supported" in post(server, "/v1/rerank", pictured).json["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="token ids"):
        client.embeddings.create(model="vector", input=[[1, 2]])
    with pytest.raises(openai.BadRequestError, match="the output 'segments'"):
        client.audio.transcriptions.create(model="ears", file=b"RIFF\0\0\0\0WAVE", response_format="srt")
    with pytest.raises(openai.NotFoundError, match="'vectors'") as raised:
        client.embeddings.create(model="vectors", input="a")
    assert raised.value.code == "model_not_found"
    assert "not valid JSON" in post(server, "/v1/embeddings", b"{").error["message"]
    assert post(server, "/v1/embeddings", {"input": "a"}).error["param"] == "model"


def test_an_error_has_a_status_before_the_first_text_and_is_an_event_after_it(client):
    failing = [{"role": "user", "content": "fail"}]
    with pytest.raises(openai.InternalServerError, match="it has failed"):
        client.chat.completions.create(model="echo", messages=failing, stream=True)
    stream = client.chat.completions.create(model="echo", messages=HELLO + failing, stream=True)
    assert next(stream).choices[0].delta.content == "user:hello;"
    with pytest.raises(openai.APIError, match="it has failed"):
        next(stream)


def test_a_key_sees_and_calls_only_its_own_models(server, client):
    assert [each.id for each in client.models.list()] == ["ears", "echo", "score", "shout", "vector"]
    assert client.models.retrieve("echo").id == "echo"
    with connect(server, "team-key-0123456789") as team, connect(server, "wrong") as stranger:
        assert [each.id for each in team.models.list()] == ["shout"]
        with pytest.raises(openai.NotFoundError):
            team.embeddings.create(model="vector", input="a")
        with pytest.raises(openai.AuthenticationError) as raised:
            stranger.embeddings.create(model="vector", input="a")
    assert raised.value.code == "invalid_api_key"


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_text_ends_before_its_stop_sequence_however_it_is_cut(pieces, stop):
    finder = StopFinder([stop])
    sent = "".join(finder.add(piece) for piece in pieces if not finder.has_stopped)
    assert sent + finder.held == "".join(pieces).partition(stop)[0]
