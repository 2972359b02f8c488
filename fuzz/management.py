"""Bundles, site files, and the codecs of management and jobs."""

import contextlib
import gzip
import io
import json
import tempfile
from pathlib import Path

import msgspec

from fuzz.registry import target
from inferry.core.errors import Error
from inferry.core.failure import Failure
from inferry.core.jobs import JobStatus
from inferry.core.request import Request, Response
from inferry.core.tensors import RawTensor
from inferry.jobs.store import JobStore
from inferry.protocols.admin import codec
from inferry.protocols.admin.operations import _Configure, _Create, change_of, read_arguments
from inferry.repository import bundle, manifest, store
from inferry.repository.repository import ModelRepository
from inferry.repository.site import Change, SiteSettings, read_site, write_site
from inferry.wire import jobs, protobuf

_FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
_BUNDLE = (_FIXTURES / "bundle-1.inferry.tar.gz").read_bytes()
_CreateRequest, _ConfigureRequest, _Model = (
    protobuf.message_class(f"inferry.admin.v1.{name}")
    for name in ("CreateModelRequest", "ConfigureModelRequest", "Model")
)
_TENSORS = {"x": RawTensor("FP32", (1, 2), bytes(8)), "y": RawTensor("BYTES", (1,), [b'{"a":1}'], "json")}


def _add(described, contents):
    """Whatever it holds, it changes nothing but its own model's folder, and nothing at all if it is refused."""
    with tempfile.TemporaryDirectory() as scratch:
        (repository := Path(scratch, "models")).mkdir()
        added = []
        try:
            store.add(ModelRepository([repository]), described, contents, SiteSettings(), 1 << 20)
            added.append(repository / described.name)
        finally:
            assert ([*Path(scratch).iterdir()], [*repository.iterdir()]) == ([repository], added)


def _with_checksums(archive):
    """A fuzzer would seldom get a header's right."""
    mended = bytearray(archive)
    for start in range(0, len(mended) - 511, 512):
        if mended[start + 257 : start + 262] == b"ustar":
            mended[start + 148 : start + 156] = b" " * 8
            mended[start + 148 : start + 155] = b"%06o\0" % sum(mended[start : start + 512])
    return bytes(mended)


@target(_BUNDLE, gzip.decompress(_BUNDLE))
def bundle_reader(data):
    packed = data if data.startswith(b"\x1f\x8b") else gzip.compress(_with_checksums(data), 1)
    _add(*bundle.read(io.BytesIO(packed).read))


@target(msgspec.json.encode(bundle.read(io.BytesIO(_BUNDLE).read)[0]))
def bundle_manifest(data):
    (described := manifest.decode(data)).check()
    for path in described.files:
        place = Path("/models", described.name, described.version, path.partition("/")[2])
        assert place.parts[:4] == ("/", "models", described.name, described.version)
        assert ".." not in place.parts


@target(
    *(path.read_bytes() for path in sorted(_FIXTURES.glob("site-*.toml"))),
    b"[settings]\na = [nan, {b = 2024-01-01}]\nc = 01:02:03\n",
)
def site_file(data):
    """What can be read can be changed, and is then written so that it reads back the same."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "site.toml")).write_bytes(data)
        write_site(path, site := Change().applied_to(read_site(path)))
        assert repr(read_site(path)) == repr(site)


def _manage(fields):
    arguments = read_arguments(fields, _Create if "files" in fields else _Configure)
    site = change_of(arguments).applied_to(SiteSettings())
    codec.to_message(_Model, {"settings": site.settings, "thresholds": site.thresholds, "rename": site.rename})
    if "files" in fields:
        store.from_files(arguments.name, arguments.version, arguments.files)[0].check()


@target(
    b'{"name":"m","version":2,"load":true,"files":{"model.py":"x","a/b":{"b64":"aGk="}},"settings":{"a":[1.5,{}]}}',
    b'{"name":"m","thresholds":{"cat":0.5},"rename":{"cat":"dog"},"unset":["settings.a"],"settings":{"a":NaN}}',
)
def admin_json(data):
    _manage(codec.from_json(data))


@target(
    b"\0" + _CreateRequest(name="m", version="1", files={"model.py": b"x"}, settings={"a": "[1]"}).SerializeToString(),
    b"\1" + _ConfigureRequest(name="m", thresholds={"a": 1}, rename={"a": "b"}, unset=["rename"]).SerializeToString(),
)
def admin_grpc(data):
    _manage(codec.from_message(protobuf.parse(_CreateRequest if data[:1] == b"\0" else _ConfigureRequest, data[1:])))


def _report(status):
    for form in ("tensors", "rows"):
        with contextlib.suppress(Error):
            json.loads(jobs.to_json("m", msgspec.structs.replace(status, form=form)))
    assert jobs.decode_job(b"".join(jobs.encode_job(status, exact=True))).state == status.state


@target(jobs.encode_put("m", "1", "a", Request(_TENSORS, {"k": 2, "t": "a"}, ("x",), "mine")))
def job_request(data):
    """It goes through the store, and comes back as its own result."""
    id, name, version, request = jobs.decode_put(data)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(JobStore(Path(scratch, "jobs"), 1 << 30)) as kept:
        kept.put(name, id, version, "tensors", request)
        [queued] = kept.next(name, set(), 1, 1 << 30, mark=False)
        kept.put(name, id, version, "tensors", queued.request)
        kept.finish({queued.number: Response(name, version, request.id, queued.request.inputs)})
        _report(kept.get(name, id, 0)[1])


@target(
    b"".join(jobs.encode_job(JobStatus("a", "done", result=Response("m", "1", "", _TENSORS)), exact=True)),
    b"".join(jobs.encode_job(JobStatus("a", "failed", failure=Failure("ModelError", "why")), exact=True)),
)
def job_answer(data):
    if (failure := jobs.decode_job(data).failure) is not None:
        failure.exception()


@target(b'{"inputs":[{"name":"x"}]}', b'{"instances":[NaN]}', b'\xef\xbb\xbf{"inputs":[]}')
def job_form(data):
    jobs.has_tensors(data)
