"""The README and the pages under docs/, followed to the letter.

`test_PAGE` follows one page, and fails if it leaves out a `sh`, `python` or `toml` block that is not in `NOT_RUN`.
"""

import http.server
import json
import re
import shutil
import threading

import click
import pandas as pd
import pytest
from support import manual_files
from support.manual import PAGES, RUNNABLE, Reader, anchors, blocks, prose
from support.manual_files import files
from support.object_store import CLOUD_VARIABLES, object_store
from support.server import REPOSITORY, serve, wait_for, write_files

from inferry.cli.main import main
from inferry.repository.discovery import read_model

#: By page, how each command that is not run here starts, and why it is not.
NOT_RUN = {
    "README": {"pip install ": "test_install.py installs the package, and `make` its extras"},
    "tutorial": dict.fromkeys(("python3 -m venv", "source ", "pip install "), "the same"),
    "triton": {"pip install ": "the same"},
    "deploying": {
        "docker ": "needs Docker; test_deployment.py runs the Dockerfile's steps",
        "kubectl ": "needs a cluster; test_deployment.py checks the manifests",
    },
    "ray": {"serve run ": "needs a Ray cluster; test_ray.py starts one", "serve deploy ": "the same"},
}
#: Flags of other programs that the manual mentions.
FOREIGN_FLAGS = {"--no-deps", "--stop-timeout", "--seconds", "--workload", "--rounds", "--out", "--env-manager"}


def excused(page):
    return tuple(NOT_RUN.get(page, ()))


def name_of_test(page):
    return "test_" + page.lower().replace("-", "_")


@pytest.fixture
def page(request, tmp_path):
    [name] = [name for name in PAGES if name_of_test(name) == request.node.name]
    reader, failures = Reader(name, tmp_path, excused(name)), request.session.testsfailed
    yield reader
    reader.close()
    if request.session.testsfailed == failures:
        assert not reader.unread, "run these, or list them in NOT_RUN"


def predictions(page, model, instances, **more):
    reply = page.server.predict(model, instances, **more)
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


def comment(page, words):
    """What a block's last comment says that it prints."""
    return page.block(words).text.rpartition("# ")[2].strip()


def test_readme(page):
    page.write(files("forest.joblib"))
    [banner] = page.sh("inferry serve forest.joblib")
    assert "curl " in banner
    page.save("def predict", "shout.py")
    assert page.sh("inferry serve shout.py")[-1].strip() == comment(page, "inferry serve shout.py")
    assert page.python("inferry.Client").strip() == comment(page, "inferry.Client")
    assert b"<html" in page.server.get("/", {"Accept": "text/html"}).body


def test_tutorial(page):
    page.save("load_wine", "train.py")
    page.sh("train.py 3 ")
    assert "predict_proba" in page.sh("inferry serve models\n")[0]
    assert page.sh('"alcohol": 13.7') == ['{"predictions":["barolo"]}']
    assert "barolo" in page.python("inferry.Client")
    assert page.sh("inferry batch")[-1].startswith('"bottle","predict","predict_proba_barbera"')
    for words in ("export INFERRY_ADMIN_KEY", "Now with the admin key", "train.py 200"):
        page.sh(words)
    counts = re.findall(r"(\d+) inferry-model-version: (\d)", page.sh("seq 100")[0])
    assert sum(int(count) for count, _ in counts) == 100
    page.sh("export INFERRY_API_KEY")
    assert "traffic: 90% to version 1, 10% to version 2" in page.sh("Now with both keys")[0]
    assert page.server.predict("wine", [[1, 2, 3, 4]]).status == 401
    assert len(json.loads(page.sh('$INFERRY_API_KEY" --data-binary')[0])["predictions"]) == 45
    page.sh("inferry bench")
    assert len(re.findall(r'^inferry_requests_total.*version="[12]"} [1-9]', page.sh("/metrics")[0], re.M)) == 2
    page.sh("2=100")
    reply = page.server.post(
        "/v1/models/wine:predict", {"instances": [[1, 2, 3, 4]]}, {"Authorization": "Bearer tutorial-api-key"}
    )
    assert reply.headers["inferry-model-version"] == "2"


def test_batch(page):
    page.write(files("churn.joblib", "customers.csv", "customers.parquet", "photos/cat.jpg"))
    page.write(files("models/classify.py", "models/shout.py"))
    page.type("inferry serve churn.joblib")
    page.sh("inferry batch churn.joblib")
    scores = pd.read_csv(page.folder / "scores.csv")
    assert list(scores["id"]) == list(manual_files.CUSTOMERS["id"])
    assert list(pd.read_parquet(page.folder / "scores.parquet")["predict"]) == list(scores["predict"])
    assert json.loads((page.folder / "labels.jsonl").read_text())["file"] == "cat.jpg"


def test_beam(page):
    page.write(files("models/shout.py"))
    assert sorted(page.python("result.inference").splitlines()) == ["a A", "b B"]
    assert page.python("with_dead_letter").startswith("5 InvalidInput ")


def test_clarifai(page):
    page.write(files("shout.py"))
    page.type("inferry serve shout.py")
    page.python("CLARIFAI_API_BASE", 'BLOCK\nassert model.predict(text="a", repeat=2) == "AA"')
    page.sh("inferry runner")
    wait_for(lambda: page.server.get("/v2/models/shout/ready").status == 200, "the runner")
    assert predictions(page, "shout", ["a"]) == ["A"]


def test_commands(page):
    page.write(files("models/distilgpt2.py", "models/resnet-50.py", "models/forest.joblib", "cat.jpg"))
    page.type("inferry serve models")
    text, concepts, probabilities = page.sh("inferry infer")
    assert text.rstrip() == " The New York"
    assert concepts.count('"name"') == 3
    assert json.loads(probabilities) == {"predict_proba": [[1, 0, 0]]}


def test_environments(page, tmp_path):
    page.variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    page.save("joblib.dump", "train.py")
    page.sh("uv venv")
    *_, log, old, new = page.sh("--install-requirements")
    assert "model 'old': uv: + scikit-learn==1.3.2" in log
    assert json.loads(old) == json.loads(new) == {"predictions": [0]}
    page.save("python = ", "models/old/inferry.toml")
    page.type("inferry serve models")
    assert predictions(page, "old", [[5.1, 3.5, 1.4, 0.2]]) == json.loads(old)["predictions"]


def test_formats(page):
    page.write({"pets/1/model.py": manual_files.PETS, "pets/2/model.py": manual_files.PETS})
    page.save("[pin]", "pets/inferry.site.toml")
    page.type("inferry serve pets")
    assert [concept["name"] for concept in predictions(page, "pets", ["a"])[0]] == ["Kätzchen", "hej"]
    assert page.server.get("/v2/models/pets").json["versions"] == ["1"]


def test_many_models(page):
    page.save("import joblib", "train.py")
    *_, listed, answered = page.sh("python train.py")
    assert len(json.loads(listed)["models"]) == 50
    assert json.loads(answered)["predictions"][0] == pytest.approx(7.5, abs=0.1)
    page.save("pinned = true", "models/shop-8.toml")
    assert predictions(page, "shop-8", [[0.5, 0.5]])[0] == pytest.approx(8.5, abs=0.1)
    assert len(page.server.workers()) <= 2


def test_canaries(page):
    page.write(files("shout.py"))
    *_, compared, split, answered, promoted = page.sh("inferry models traffic")
    assert "Shadow version 2 disagreed on 0 of" in compared
    assert "1=90% 2=10%" in split
    assert re.search("inferry-model-version: [12]", answered)
    assert "%" not in promoted
    assert page.server.predict("shout", ["a"]).headers["inferry-model-version"] == "2"


def test_prediction_log(page):
    page.write(files("shout.py"))
    page.sh("--log-predictions log")
    [line] = wait_for(lambda: [text for path in page.folder.glob("log/shout/*") if (text := path.read_text())])
    assert json.loads(line) | {"time": ""} == json.loads(page.block('"row"').text) | {"time": ""}
    page.sh("inferry batch")
    [row] = pd.read_csv(page.folder / "replay.csv").to_dict("records")
    assert (row["request_id"], row["logged_output"], row["output"]) == ("order-17", "HELLO", "HELLO")


def test_teams(page):
    page.write(files("shout.py"))
    page.save("[support]", "keys.toml")
    _, answered, listed = page.sh("--keys-file")
    assert json.loads(answered) == {"predictions": ["HELLO"]}
    assert listed == comment(page, "--keys-file")


def test_graphpipe(page):
    page.write(files("diabetes.joblib"))
    page.type("inferry serve diabetes.joblib")
    [mean] = predictions(page, "diabetes", [[0] * 10])
    assert float(page.python("remote.execute").strip("[]\n")) == pytest.approx(mean)


def test_mlflow(page):
    page.variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "INFERRY_CACHE_DIR": str(page.folder / "cache")}
    page.python("log_model")
    assert json.loads(page.sh("inferry serve iris")[-1])["predictions"][0][0] > 0.9
    page.sh("models:/iris@champion")
    assert predictions(page, "iris", [[5.1, 3.5, 1.4, 0.2]])[0][0] > 0.9


def test_mlserver(page):
    page.write({"models/iris/model.joblib": files("forest.joblib")["forest.joblib"]})
    page.write({"models/iris/model-settings.json": page.block('"implementation"').text})
    [output] = json.loads(page.sh("inferry serve models")[-1])["outputs"]
    assert (output["name"], output["data"]) == ("predict_proba", [1, 0, 0])


def test_tensorflow_serving(page):
    page.write(files("forest.joblib"))
    _, answered, status, metadata = map(json.loads, ["0", *page.sh("inferry serve")[1:]])
    assert answered == {"outputs": [0]}
    assert status["model_version_status"][0]["state"] == "AVAILABLE"
    assert metadata["model_spec"]["name"] == "forest"


def test_jobs(page):
    page.write(files("shout.py"))
    page.type("inferry serve shout.py")
    assert json.loads(page.sh("curl -X PUT")[-1]) == json.loads(page.block('"state"').text)
    within = """
        import inferry
        model = inferry.Client("http://localhost:8000").model("shout")
        BLOCK
        assert list(job.result()["output"]) == ["HELLO"]
    """
    page.python("model.submit", within)


def test_managing(page):
    def labels():
        return [concept["name"] for concept in predictions(page, "pets", ["a"])[0]]

    page.write(files("shout.py"))
    page.sh("inferry serve models")
    page.sh("inferry models create")
    assert (page.folder / "shout-1.inferry.tar.gz").exists()
    assert page.type("inferry workers list shout").count("ready") == 2

    page.save("[[warmup]]", "shout.toml")
    page.type("inferry check shout.py")

    page.write({"models/pets/3/model.py": manual_files.PETS, "edge.toml": "[thresholds]\ncat = 0.5"})
    page.type("inferry models load pets")
    page.sh("inferry models configure")
    assert labels() == ["cat", "hej"]

    page.type("mkdir elsewhere && inferry serve elsewhere")
    page.sh("inferry import")
    assert (page.folder / "edge-models/pets/3/model.py").exists()
    assert labels() == ["dog", "hello"]


def test_model_files(page):
    within = """
        import torch
        net, example = torch.nn.Linear(2, 1), torch.ones(2, 2)
        BLOCK
        assert torch.export.load("net.pt2").module()(torch.ones(5, 2)).shape == (5, 1)
    """
    page.python("torch.export.save", within)
    page.save('runtime = "hf"', "gpt/inferry.toml")
    assert read_model("gpt", page.folder / "gpt", "").runtime == "hf"


def test_text_models(page):
    page.sh("all-MiniLM-L6-v2\n")
    assert page.python("embeddings.create") == "384\n"
    assert [each["index"] for each in json.loads(page.sh("/v1/rerank")[-1])["results"]] == [1]
    page.sh("hf://HuggingFaceTB")
    assert "Paris" in page.python("chat.completions")
    assert json.loads(page.sh("Name a colour")[0])["output"]


class _Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.spans += self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()


def test_observing(page):
    page.write(files("shout.py", "churn.joblib", "customers.csv"))
    with http.server.HTTPServer(("127.0.0.1", 0), _Collector) as collector:
        collector.spans, page.ports["4318"] = b"", collector.server_port
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        try:
            page.sh("OTEL_EXPORTER_OTLP_ENDPOINT")
            predictions(page, "shout", ["a"])
            page.close()
        finally:
            collector.shutdown()
    assert b"model shout" in collector.spans
    page.type("inferry serve shout.py churn.joblib")
    page.sh("inferry bench")
    for series in re.findall(r"inferry_\w+", page.block("histogram_quantile").text):
        assert series.encode() in page.server.get("/metrics").body


def test_protocols(page):
    page.write(files("models/distilgpt2.py", "models/resnet-50.py", "models/churn.joblib", "cat.jpg", "customers.csv"))
    page.type("inferry serve models")
    form, raw = map(json.loads, page.sh("image=@cat.jpg"))
    assert form == raw
    assert len(form["predictions"][0]) == 3
    body, upload = map(json.loads, page.sh("@customers.csv"))
    assert body == upload
    assert len(body["predictions"]) == len(manual_files.CUSTOMERS)
    assert page.sh("generate_stream") == [page.block("data: ").text + "\n"]


def test_python(page):
    page.write({"served/name/2/model.py": manual_files.EVERY_METHOD})
    page.write(files("served/embed.py", "served/distilgpt2.py", "models/embed.py"))
    page.type("inferry serve served")
    client = 'import inferry\nclient = inferry.Client("http://localhost:8000")\n'
    assert page.python("model.stream", client + 'texts = ["a", "b"]\nBLOCK') == "Once more\nA\nB\n[0.5]\n"
    page.python("wait_until_ready", 'import inferry\nkey = "any"\nBLOCK\nassert vectors.shape == (2, 384)')
    page.python("register_plugin", client + 'get_token = lambda: "any"\nBLOCK\nassert client.is_ready("embed")')
    page.python("server.listen", "import inferry\nBLOCK")
    within = """
        BLOCK
        from fastapi.testclient import TestClient
        with TestClient(app, "http://localhost") as caller:
            caller.post("/inference/v1/models/embed:predict", json={"instances": ["a"]}).raise_for_status()
    """
    page.python("fastapi.FastAPI", within)
    within = """
        import asyncio, inferry
        async def main():
            BLOCK
        asyncio.run(main())
    """
    assert page.python("inferry.AsyncClient", within) == " The New York"


def test_storage(page, tmp_path):
    page.write(files("shout.py") | {"words.csv": "text\na\nb\n"})
    with object_store() as store:
        page.variables = {name: value for name, value in page.variables.items() if not name.startswith(CLOUD_VARIABLES)}
        page.variables |= store.variables | {"XDG_CACHE_HOME": str(tmp_path)}
        page.ports["9000"], store.bucket = store.port, "demo"
        page.sh("export AWS_ENDPOINT_URL")
        page.python("create_bucket")
        page.sh("inferry serve s3://demo/models")
        assert predictions(page, "shout", ["a"]) == ["A"]
        assert store.get("scores/words.csv").split()[1:] == [b'1,"A"', b'2,"B"']


def test_tabular(page):
    page.write(files("churn.joblib"))
    page.save("[columns]", "churn.toml")
    page.type("inferry serve churn.joblib")
    [answer] = page.sh("churn:predict")
    assert list(json.loads(answer)["predictions"][0]) == ["predict", "predict_proba"]
    assert (
        predictions(page, "churn", [{"age": "41", "plan": "pro", "id": 7, "spend": None}])
        == json.loads(answer)["predictions"]
    )


def test_triton(page):
    model = manual_files.TRITON_MODEL
    page.write({"model.py": model, "models/twice/1/model.py": model})
    page.write({"models/twice/config.pbtxt": manual_files.TRITON_CONFIG})
    page.save("repeatable = true", "models/twice/inferry.toml")
    page.sh("--model-repository")
    assert predictions(page, "twice", [[2]]) == [[4]]
    page.python("install()", "BLOCK\nassert response.output_tensors()[0].as_numpy().tolist() == [[2, 2]]")


def test_writing_models(page):
    page.write(files("models/scorer/weights.npy", "models/shout.py", "cat.jpg"))
    page.save("class Scorer", "models/scorer/model.py")
    page.save("max_size=32", "models/letters.py")
    page.save("max_cost", "models/padded.py")
    page.save("def generate", "models/streams.py")
    page.save("inferry.Image", "models/bright.py")
    page.save('inferry.model("shout")', "models/length.py")
    page.type("inferry serve models")
    assert predictions(page, "scorer", [[1, 2], [3, 4]]) == [5, 11]
    assert predictions(page, "letters", ["aAb"], parameters={"lower": True}) == [2]
    assert predictions(page, "padded", ["a", "b" * 5000]) == ["a", "b" * 5000]
    assert predictions(page, "length", ["maß"]) == [4]
    assert page.type("inferry infer localhost:8000 streams prompt=a count=2") == "a 0\na 1\n"
    assert page.type("inferry infer localhost:8000 streams --method stream chunk=a chunk=b").strip() == "AB"
    bright = page.server.post("/v1/models/bright:predict", (page.folder / "cat.jpg").read_bytes())
    assert bright.json == {"predictions": [[{"name": "bright", "value": 1}]]}
    page.save("FastAPI()", "quote.py")
    assert json.loads(page.sh("inferry serve quote.py")[-1]) == {"predictions": [{"price": 1000, "currency": "CHF"}]}


def test_a_protocol_and_a_runtime_are_added_with_one_file_and_one_line_each(tmp_path):
    """The `py` blocks of the architecture page go into a copy of the source."""
    source = shutil.copytree(REPOSITORY / "src/inferry", tmp_path / "src/inferry")
    protocol, runtime = (block.text for block in blocks("architecture") if block.language == "py")
    write_files(source, {"protocols/words/routes.py": protocol, "runtimes/scale.py": runtime})
    for line, registry, file in re.findall(r"add\s`(.*)` to `(\w+)` in `(.*?)`", PAGES["architecture"].read_text()):
        (source / file).write_text(re.sub(rf"(?m)^{registry} = .", rf"\g<0>{line},", (source / file).read_text()))
    models = write_files(tmp_path / "models", files("shout.py") | {"double.scale": "2"})
    with serve(
        *(path for path in models.rglob("*") if path.is_file()), env={"PYTHONPATH": str(source.parent)}
    ) as server:
        assert server.predict("double", [1, 2.5]).json == {"predictions": [2, 5]}
        assert server.post("/words/shout", b"a\nb").json == {"output": ["A", "B"]}


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_run_or_has_a_reason_not_to_be(name):
    assert {block.language for block in blocks(name)} <= {*RUNNABLE, "json", "promql", "mermaid", "py", ""}
    assert PAGES[name].read_text().count("```") == 2 * len(blocks(name))
    steps = [step for block in blocks(name) for step in block.steps]
    assert name_of_test(name) in globals() or all(step.startswith(excused(name)) for step in steps)
    for start in excused(name):
        assert any(step.startswith(start) for step in steps), f"NOT_RUN no longer needs {start!r}"
    for block in blocks(name):
        if block.language == "json":
            json.loads(block.text)


@pytest.mark.parametrize("name", PAGES)
def test_every_relative_link_leads_to_a_file_and_a_heading(name):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(PAGES[name])):
        path, _, anchor = link.partition("#")
        target = PAGES[name].parent / path if path else PAGES[name]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+)\.md\)", prose(REPOSITORY / "README.md")))
    assert linked == set(PAGES) - {"README"}


def flags_of(command, hidden=True):
    """Its long flags, and those of its subcommands."""
    options = [each for each in command.params if isinstance(each, click.Option) and (hidden or not each.hidden)]
    own = {flag for option in options for flag in option.opts if flag.startswith("--")}
    names = command.list_commands(None) if isinstance(command, click.Group) else []
    return own.union(*(flags_of(command.get_command(None, name), hidden) for name in names))


def spelled_out(flag):
    """The flags that `--{a,b}-c[-d]` stands for."""
    if (group := re.search(r"\{(.*?)\}|\[(.*?)\]", flag)) is None:
        return {flag}
    choices = group[1].split(",") if group[1] else ["", group[2]]
    return {each for choice in choices for each in spelled_out(flag.replace(group[0], choice, 1))}


def flags_in(text):
    found = re.findall(r"(?<![\w-])--(?:[a-z-]|\{[a-z,-]+\}|\[[a-z-]+\])+(?![\w*-])", text)
    return {each for flag in found if re.search("[a-z]", flag) for each in spelled_out(flag)}


def test_the_flags_under_each_command_are_that_commands():
    sections = re.findall(r"^## `inferry (\w+)(.*?)(?=^## |\Z)", PAGES["commands"].read_text(), re.M | re.S)
    assert sections
    for command, text in sections:
        assert flags_in(text) <= flags_of(main.get_command(None, command)), command


def test_the_manual_names_every_flag_and_no_other():
    unknown = flags_in("\n".join(map(prose, PAGES.values()))) - flags_of(main) - FOREIGN_FLAGS
    assert not unknown
    missing = flags_of(main, hidden=False) - flags_in("\n".join(path.read_text() for path in PAGES.values()))
    assert not missing
