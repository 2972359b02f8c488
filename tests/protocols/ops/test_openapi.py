"""`/openapi.json`. schemathesis tries it at length, in `integrations/test_schemathesis.py`."""

import jsonschema_rs
import pytest
from schemathesis.specs.openapi.definitions import OPENAPI_31
from support.managed import ADMIN, KEY
from support.server import serve, write_files
from support.signatures import FILES

KEYED = {"Authorization": f"Bearer {KEY}"}
BROKEN = "raise OSError('no weights')\ndef predict(word: str) -> str: ..."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), FILES | {"broken.py": BROKEN})
    with serve(folder, "--strict-readiness=false", env=ADMIN | {"INFERRY_API_KEY": "other-key"}) as server:
        yield server


@pytest.fixture
def document(server):
    return server.get("/openapi.json", KEYED).json


def json_of(part):
    return part["content"]["application/json"]


def fits(value, schema, document):
    return jsonschema_rs.Draft202012Validator({**schema, "components": document["components"]}).is_valid(value)


def test_it_is_valid_openapi_with_an_identifier_of_its_own_for_each_operation(document):
    jsonschema_rs.validate(OPENAPI_31, document)
    ids = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(set(filter(str.isidentifier, ids))) == len(ids)


def test_it_needs_the_key_and_says_which_routes_do_not(server, document):
    assert server.get("/openapi.json").status == 401
    assert document["security"] == [{"key": []}]
    for path, operations in document["paths"].items():
        [(method, operation)] = operations.items()
        assert (server.request(method.upper(), path).status == 200) == (operation.get("security") == []), path


def test_every_example_fits_its_schema_and_so_does_its_answer(server, document):
    posts = {path: operations["post"] for path, operations in document["paths"].items() if "post" in operations}
    for path, operation in posts.items():
        request, answers = json_of(operation["requestBody"]), operation["responses"]["200"]["content"]
        assert ("example" in request) == ("anything" not in path)  # Its signature leaves too much open.
        if "example" in request:
            assert fits(request["example"], request["schema"], document), path
            reply = server.post(path, request["example"], KEYED)
            assert (reply.status, reply.headers.get_content_type()) == (200, *answers), (path, reply.body)
            assert "stream" in path or fits(reply.json, answers["application/json"]["schema"], document), path


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        ("rows", [[1, 2.5]], [[1, 2, 3]]),
        ("fixed", [[1, 2, 127]] * 2, [[1, 2, 128]] * 2),
        ("triton", [[1, 2]] * 4, [[1, 2]] * 5),
        ("anything", [[[1], [2]]], [{"x": {}}]),
        ("tree", [{"colour": "red", "weight": 9}], [{"colour": "red", "weight": 1, "children": [{"weight": 1}]}]),
        ("another%20tree", [{"nodes": [{"name": "a"}], "depth": 1}], [{"nodes": [{"name": "a"}], "depth": 0}]),
        ("table", [{"amount": None, "country": "NL"}], [{"amount": "much", "country": "NL"}]),
        ("binary", [{"b64": "/w=="}], [1]),
    ],
)
def test_a_models_schema_takes_and_refuses_what_the_model_does(server, document, model, good, bad):
    path = f"/v1/models/{model}:predict"
    schema = json_of(document["paths"][path]["post"]["requestBody"])["schema"]
    for instances, status in ((good, 200), (bad, 400)):
        assert server.post(path, {"instances": instances}, KEYED).status == status
        assert fits({"instances": instances}, schema, document) == (status == 200)


def test_it_has_the_models_that_serve_and_follows_unloads_and_loads(server):
    def has(model):
        return any(f"/models/{model}" in path for path in server.get("/openapi.json", KEYED).json["paths"])

    assert not has("broken")
    for verb in ("unload", "load"):
        assert server.post(f"/admin/v1/models/options/{verb}", {}, KEYED).status == 200
        assert has("options") == (verb == "load")
