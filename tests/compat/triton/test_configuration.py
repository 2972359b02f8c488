"""Reading `config.pbtxt`, the settings beside it, and what a Triton client's load puts in its place."""

import base64
import codecs
import json

import pytest
from support.managed import ADMIN, KEY
from support.server import wait_for, write_files
from support.triton_site import WORDS, ensemble, fails, said, source, triton_site, words

from inferry.core.errors import LoadError
from inferry.repository.discovery import read_model

AS_WRITTEN = """
# Größe: comments may hold anything
name: 'as-written'
backend : "python",
max_batch_size: 0x4;
input [
  {
    name: "WORD"  # the text
    data_type: TYPE_STRING,
    dims: [ 1 ]
  }, { name: "MASK" data_type: TYPE_BOOL dims: [-1, 2] optional: True }
]
input: { name: "MORE" data_type: TYPE_FP32 dims: 3 dims: 4 optional: true format: FORMAT_NONE }
output < name: "OUT" data_type: TYPE_STRING dims: 1 >
parameters: { key: "one" value: { string_value: "a" "b" } }
parameters [ { key: "two", value { string_value: "grüß # \\"x\\"" } }, { key: "EXECUTION_ENV_PATH" value {} } ]
instance_group [ { count: 1 kind: KIND_GPU gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
dynamic_batching { }
optimization { cuda { graphs: true } execution_accelerators { gpu_execution_accelerator: [ { name: "tensorrt" } ] } }
"""
BATCHING = WORDS + "dynamic_batching {}"
AS_JSON = {
    "backend": "python",
    "max_batch_size": "2",
    "input": [{"name": "WORD", "data_type": "TYPE_STRING", "dims": ["1"]}],
    "output": [{"name": "OUT", "data_type": "TYPE_STRING", "dims": [1]}],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


@pytest.fixture(scope="module")
def plain(site):
    return site.model().write().load()


def test_the_syntax_of_real_files_is_read_and_each_note_is_logged_once(site):
    model = site.model("as-written").write(AS_WRITTEN).load().load()
    config = model.config
    assert [(each["name"], each["dims"], each["optional"]) for each in config["input"]] == [
        ("WORD", [1], False),
        ("MASK", [-1, 2], True),
        ("MORE", [3, 4], True),
    ]
    assert [config["parameters"][key]["string_value"] for key in ("one", "two")] == ["ab", 'grüß # "x"']
    assert [(each["kind"], each["gpus"]) for each in config["instance_group"]] == [("KIND_CPU", [])] * 2
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    arguments = json.loads(model.ask("args"))
    assert json.loads(arguments["model_config"]) == config
    assert (arguments["model_instance_kind"], arguments["model_repository"]) == ("CPU", str(model.folder))
    wait_for(lambda: len(model.processes) == 2)
    for note in ("KIND_GPU is asked for", "optimization has no effect"):
        assert site.server.output.count(f"model 'as-written': {note}") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(site, plain, encoding):
    text = ensemble((plain, "WORD", "OUT")) + '\n# é\nparameters { key: "k" value { string_value: "é" } }'
    model = site.model().write(text.replace("\n", "\r\n").encode(encoding), {}).load()
    assert model.config["parameters"] == {"k": {"string_value": "é"}}


def test_text_that_is_not_utf8_may_be_in_a_comment_but_is_never_misread(site, plain):
    text = ensemble((plain, "WORD", "OUT")) + "\n# é\n"
    assert site.model().write(text.encode("cp1252"), {}).load().ask("a") == "a"
    with fails("config.pbtxt, line 8: .*save the file as UTF-8"):
        site.model().write((text + 'parameters { key: "k" value { string_value: "é" } }').encode("cp1252"), {}).load()


def test_labels_that_are_not_utf8_are_warned_of(site, plain):
    head = WORDS.replace('"OUT"', '"OUT" label_filename: "labels.txt"')
    model = site.model().write(ensemble((plain, "WORD", "OUT"), head=head), {"labels.txt": "bär".encode("cp1252")})
    assert f"model '{model.load().name}': 'labels.txt' is not UTF-8" in site.server.output


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("max_batchsize: 4", 'config.pbtxt, line 5: .*no field named "max_batchsize"'),
        ("\n\nmax_batch_size: 8", "config.pbtxt, line 7: .*multiple"),
        ('input { name: "B"\n data_type: TYPE_FLOAT }', "config.pbtxt, line 6: .*TYPE_FLOAT"),
        ("dynamic_batching {", "config.pbtxt, line 5: "),
        ("name: “quoted”", "config.pbtxt, line 5: "),
        ("dynamic_batching {}\nsequence_batching {}", "config.pbtxt, line 6: .*dynamic_batching"),
        ('name: "other"', "has the name 'other', which must be the folder's"),
        ("version_policy { specific { versions: 7 } }", r"asks for \[7\], and none of those is on disk"),
        ('default_model_filename: "absent.py"', "has no absent.py"),
        ('input { name: "B" data_type: TYPE_FP32 }', "input 'B' must have a name, a data_type and dims"),
        ('output { name: "B" data_type: TYPE_FP32 dims: 1 label_filename: "gone.txt" }', "cannot read 'gone.txt'"),
        ("sequence_batching { oldest { max_candidate_sequences: -1 } }", "max_candidate_sequences"),
        ('sequence_batching { state { input_name: "I" output_name: "O" dims: 1 } }', "the state 'I'"),
        (
            'sequence_batching { state { input_name: "I" data_type: TYPE_FP64 dims: [1000000, 1000000] } }',
            "the state 'I'",
        ),
        (
            'model_warmup { name: "w" inputs { key: "WORD" value { data_type: TYPE_FP64 dims: 1000000000000 } } }',
            "failed to run warmup sample 'w'",
        ),
    ],
)
def test_a_mistake_fails_the_load_with_its_place_and_its_cause(site, more, message):
    model = site.model().write(WORDS + more)
    with fails(f"failed to load '{model.name}'.*{message}"):
        model.load()


def test_the_limit_on_instances_is_for_all_groups_together(tmp_path):
    write_files(tmp_path, {"config.pbtxt": WORDS + "instance_group [{ count: 1000 }, { count: 25 }]", "model.py": ""})
    with pytest.raises(LoadError, match="at most 1024 instances"):
        read_model("m", tmp_path, "")  # Not in a server, which would start them all if this failed.


@pytest.mark.parametrize(
    ("config", "file", "backend"),
    [
        ('platform: "tensorrt_plan"', "model.plan", "tensorrt"),
        (None, "model.plan", "tensorrt"),
        ("", "model.savedmodel/saved_model.pb", "tensorflow"),
        ('backend: "vllm"', "model.json", "vllm"),
    ],
)
def test_a_backend_that_we_lack_is_named(site, config, file, backend):
    with fails(f"the backend '{backend}' is not supported"):
        site.model().write(config, {f"1/{file}": b"x"}).load()


def test_the_version_policy_chooses_among_the_numbered_folders(site):
    files = {f"{version}/model.py": source(f"v{version}") for version in ("1", "2", "10", "011", "old")}
    model = site.model().write(WORDS + "version_policy { latest { num_versions: 2 } }", files).load()
    assert sorted(site.http.get_model_metadata(model.name)["versions"], key=int) == ["2", "10"]
    assert (model.ask("a"), model.ask("a", model_version="2")) == ("v10a", "v2a")
    with fails("version 1 is not found", "NOT_FOUND"):
        model.ask("a", model_version="1")


def test_requests_stay_separate_and_fail_together_as_on_triton(site):
    model = site.model().write(BATCHING).load()
    with fails("batch-size must be <= 4", "INVALID_ARGUMENT"):
        model.ask(*"abcde")
    with model.holding("first"):
        first, *batch = model.start("first"), model.enqueue("a", "b"), model.enqueue("raise")
    assert first.text() == "first"
    for pending in batch:
        with fails("cannot take that", "INTERNAL"):
            pending.text()
    assert model.notes == ["first", "a b | raise"]


def test_a_settings_file_can_make_a_model_repeatable_and_limit_its_time(site):
    model = site.model().write(BATCHING, {"1/model.py": source(), "inferry.toml": "repeatable = true"}).load()
    with model.holding("first"):
        _, good, bad = model.start("first"), model.enqueue("a", "b"), model.enqueue("raise")
    assert good.text() == "a b"
    with fails("cannot take that", "INTERNAL"):
        bad.text()
    assert model.ask("die-once") == "die-once"
    model.write(BATCHING, {"inferry.toml": "timeout_s = 0.3"}).load()
    with model.holding("hang"), fails("timeout_s", "DEADLINE_EXCEEDED"):
        model.ask("hang")


def test_a_settings_file_sets_the_workers(site):
    model = site.model().write(WORDS + "instance_group { count: 5 }")
    model.write(None, {"inferry.toml": "workers = 2"}).load()
    assert len(model.processes) == 2
    with fails("inferry.toml: unknown key 'worker'"):
        model.write(None, {"inferry.toml": "worker = 2"}).load()


def test_max_batch_size_in_a_settings_file_joins_requests_and_splits_large_ones(site):
    model = site.model().write(WORDS, {"1/model.py": source(), "inferry.toml": "max_batch_size = 3"}).load()
    with model.holding("first"):
        _, two, one = model.start("first"), model.enqueue("a", "b"), model.enqueue("c")
    assert (two.text(), one.text(), model.ask(*"defgh")) == ("a b", "c", "d e f g h")
    assert model.notes == ["first", "a b c", "d e f", "g h"]
    with fails("max_batch_size in inferry.toml needs a model that batches"):
        model.write(WORDS + "sequence_batching {}", {}).load()


def test_an_override_holds_until_the_next_load_and_a_bad_one_changes_nothing(site):
    model = site.model().write().load(config=json.dumps(AS_JSON))
    for bad in ("{", '{"max_batchsize": 1}', json.dumps(AS_JSON | {"name": "other"})):
        with fails("failed to load"):
            model.load(config=bad)
    assert (model.config["max_batch_size"], model.ask("a")) == (2, "a")
    assert model.load().config["max_batch_size"] == 4


@pytest.mark.parametrize("outside", ["../secret.txt", "../../secret.txt", "{models}/secret.txt"])
def test_no_name_in_an_override_leads_out_of_the_model(site, plain, outside):
    (site.models / "secret.txt").write_bytes(codecs.BOM_UTF8)
    path = outside.format(models=site.models)
    state = {"input_name": "I", "output_name": "O", "data_type": "TYPE_UINT8", "dims": [3]}
    sample = {"WORD": {"data_type": "TYPE_STRING", "dims": [1], "input_data_file": path}}
    changes = [{"default_model_filename": path}, {"output": [AS_JSON["output"][0] | {"label_filename": path}]}]
    if outside.startswith("../../"):
        changes += [
            {"model_warmup": [{"name": "w", "inputs": sample}]},
            {"sequence_batching": {"state": [state | {"initial_state": [{"dims": [3], "data_file": path}]}]}},
        ]
    for change in changes:
        with fails("leads out of the model's folder"):
            plain.load(config=json.dumps(AS_JSON | change))


def test_files_are_refused_where_there_is_no_admin_key(site):
    for client in (site.grpc, site.http):
        with fails("management is off", "(403|PERMISSION_DENIED)"):
            client.load_model("sent", config=json.dumps(AS_JSON), files={"file:1/model.py": source().encode()})
    assert not site.grpc.is_model_ready("sent")


def test_files_need_the_admin_key_stay_in_their_folder_and_go_with_the_model(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (models := tmp_path / "models").mkdir()
    user, admin = ({"authorization": f"Bearer {key}"} for key in ("user-key", KEY))
    config, code = json.dumps(AS_JSON), source("sent ").encode()
    with triton_site(models, env={**ADMIN, "INFERRY_API_KEY": "user-key", "TMPDIR": str(scratch)}) as site:
        for client in (site.grpc, site.http):
            with fails("needs the admin key"):
                client.load_model("sent", user, config=config, files={"file:1/model.py": code})
        for path in ("../model.py", "1/../../model.py", str(tmp_path / "model.py"), "1/" + "x" * 300, ""):
            with fails("failed to load 'sent'", "INVALID_ARGUMENT"):
                site.grpc.load_model("sent", admin, config, {f"file:{path}": code})
        with fails("a model's name is", "INVALID_ARGUMENT"):
            site.grpc.load_model("../sent", admin, config, {"file:1/model.py": code})
        with fails("requires 'config'", "INVALID_ARGUMENT"):
            site.grpc.load_model("sent", admin, None, {"file:1/model.py": code})
        body = {"parameters": {"config": config, "file:1/model.py": base64.b64encode(code).decode()}}
        assert site.server.post("/v2/repository/models/sent/load", body, admin).status == 200
        assert said(site.grpc.infer("sent", words("a"), headers=user)) == "sent a"
        assert [path.parent.parent.name for path in tmp_path.rglob("model.py")] == ["sent"]
        site.grpc.unload_model("sent", admin)
        wait_for(lambda: not any(scratch.iterdir()), "the files to go")
