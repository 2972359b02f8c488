import pytest

from inferry.core.errors import LoadError
from inferry.storage.urls import is_safe_path, parse_url, redact

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize(
    ("text", "provider", "account", "endpoint"),
    [
        ("s3://box/a/b/", "s3", "", ""),
        ("s3://localhost:9000/box/a/b", "s3", "", "http://localhost:9000"),
        ("s3://https://store.test:9000/box/a/b", "s3", "", "https://store.test:9000"),
        ("s3://http://store.test/box/a/b", "s3", "", "http://store.test"),
        ("gs://box/a/b", "gcs", "", ""),
        ("az://box/a/b", "azure", "", ""),
        ("as://team/box/a/b", "azure", "team", ""),
        ("abfss://box@team.dfs.core.windows.net/a/b", "azure", "team", ""),
        ("https://team.blob.core.windows.net/box/a/b?sig=x", "azure", "team", ""),
    ],
)
def test_each_spelling_names_the_same_place(text, provider, account, endpoint):
    url = parse_url(text)
    assert (url.provider, url.bucket, url.key, url.account, url.endpoint) == (provider, "box", "a/b", account, endpoint)
    assert str(url) == text.partition("?")[0].rstrip("/")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ftp://host/model.onnx?hunter2", "expected s3://, gs://"),
        ("http://example.test/model.onnx?hunter2", "only for a file on localhost"),
        ("https://user:hunter2@example.test/models/", "the URL of one file"),
        ("s3://key:hunter2@box/models", "credentials belong in the environment"),
        ("s3://key:a/hunter2?x@box/models", "credentials belong in the environment"),
        ("s3://box/model.onnx?X-Amz-Signature=hunter2", "takes no query"),
        ("s3://box/a/../b", "'..'"),
        ("https://example.test/%2e%2e?hunter2", "'..'"),
        ("s3://", "expected s3://BUCKET/PATH"),
    ],
)
def test_a_bad_url_is_explained_without_its_credentials(text, cause):
    with pytest.raises(LoadError) as raised:
        parse_url(text)
    assert cause in str(raised.value)
    assert "hunter2" not in str(raised.value) + redact(text)


def test_credentials_are_in_no_form_of_a_url():
    url = parse_url("https://user:hunter2@example.test/a%20b/model.onnx?sig=hunter2")
    assert str(url) == "https://example.test/a b/model.onnx"
    assert "hunter2" not in repr(url)


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/etc/x", "a//b", ".", "", "a\0b", "a\nb"])
def test_unsafe_paths(path):
    assert not is_safe_path(path)
