"""Creates obstore's client for a URL, with the endpoint and the credentials that its cloud's own tools would use.

obstore reads most of the environment itself. This module adds the variables and files that it does not know.
"""

import base64
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from inferry.core.about import __version__
from inferry.storage.objects import AccessDenied
from inferry.storage.urls import StorageUrl

READ_TIMEOUT_S = 20
#: obstore's default `timeout` would end any download after 30 s. A stalled one is ended by `read_timeout` instead.
_CLIENT_OPTIONS = {
    "connect_timeout": timedelta(seconds=5),
    "read_timeout": timedelta(seconds=READ_TIMEOUT_S),
    "timeout": timedelta(days=1),
    "user_agent": f"inferry/{__version__}",
}
#: A download that is cut is resumed, which counts as a retry.
_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(days=1)}
_AWS_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class Connection(NamedTuple):
    """A client, and the endpoint or account that tells its bucket from another of the same name."""

    store: S3Store | GCSStore | AzureStore | HTTPStore
    endpoint: str


def connect(url: StorageUrl) -> Connection:
    return {"s3": _s3, "gcs": _gcs, "azure": _azure, "http": _http}[url.provider](url)


def is_anonymous_s3() -> bool:
    return _is_set("AWS_SKIP_SIGNATURE")


def _s3(url: StorageUrl) -> Connection:
    config: dict[str, Any] = {}
    if not (is_anonymous_s3() or _first_of("AWS_ACCESS_KEY_ID")) and _has_aws_profile():
        config = _aws_profile()
    has_credentials = "credential_provider" in config or is_anonymous_s3() or _first_of(*_AWS_CREDENTIAL_VARIABLES)
    if not has_credentials and _is_set("AWS_EC2_METADATA_DISABLED"):  # obstore would ask the metadata service anyway.
        raise AccessDenied(
            f"cannot read {url}: there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true"
        )
    from_environment = _first_of("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if endpoint := url.endpoint or from_environment or config.get("endpoint", ""):
        config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    return Connection(S3Store(url.bucket, **config, **_options(endpoint)), endpoint)


def _has_aws_profile() -> bool:
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    return bool(_first_of("AWS_PROFILE")) or any(Path(file).expanduser().is_file() for file in files)


def _aws_profile() -> dict[str, Any]:
    """Read the shared files with botocore, which also handles single sign-on and assumed roles."""
    import botocore.exceptions
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.get_session()
    try:
        profile, credentials = session.get_scoped_config(), session.get_credentials()
    except botocore.exceptions.BotoCoreError as error:
        raise AccessDenied(f"cannot read the AWS profile: {error}") from None
    config = {
        "region": _first_of("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
        "endpoint": profile.get("endpoint_url"),
        # botocore renews temporary credentials at least ten minutes before they expire.
        "credential_provider": credentials and Boto3CredentialProvider(session, ttl=timedelta(minutes=10)),
    }
    return {name: value for name, value in config.items() if value}


def _gcs(url: StorageUrl) -> Connection:
    config: dict[str, Any] = {}
    if emulator := _first_of("STORAGE_EMULATOR_HOST"):
        config = {"base_url": emulator if "://" in emulator else f"http://{emulator}", "skip_signature": True}
    endpoint = config.get("base_url") or _first_of("GOOGLE_BASE_URL")
    return Connection(GCSStore(url.bucket, **config, **_options(endpoint)), endpoint)


def _azure(url: StorageUrl) -> Connection:
    parts = (part.partition("=") for part in _first_of("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    connection = {name.strip(): value for name, _, value in parts}
    if url.account and connection.get("AccountName", url.account) != url.account:
        connection = {}
    named_account = _first_of("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    account = url.account or connection.get("AccountName") or named_account
    if not account:
        raise AccessDenied(f"cannot read {url}: the URL names no storage account; set AZURE_STORAGE_ACCOUNT")
    endpoint = connection.get("BlobEndpoint") or _first_of("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    if not endpoint and "EndpointSuffix" in connection:
        endpoint = f"https://{account}.blob.{connection['EndpointSuffix']}"
    found = {
        "account_name": account,
        "endpoint": endpoint,
        "account_key": connection.get("AccountKey") or _first_of("AZURE_STORAGE_KEY"),
    }
    config: dict[str, Any] = {name: value for name, value in found.items() if value}
    if token := url.query or connection.get("SharedAccessSignature"):  # A provider outranks the environment's key.
        config["credential_provider"] = lambda: {"sas_token": token, "expires_at": None}
    return Connection(AzureStore(url.bucket, **config, **_options(endpoint)), f"{account} {endpoint}")


def _http(url: StorageUrl) -> Connection:
    options = _options(url.base)
    if url.user:
        name, _, password = map(unquote, url.user.partition(":"))
        basic = base64.b64encode(f"{name}:{password}".encode()).decode()
        options["client_options"]["default_headers"] = {"Authorization": f"Basic {basic}"}
    address = f"{url.base}/{url.raw_path}{'?' * bool(url.query)}{url.query}"
    return Connection(HTTPStore(address, **options), "")


def _options(endpoint: str) -> dict[str, Any]:
    """Plain HTTP is allowed only where the user has asked for it, and so never after a redirect from HTTPS."""
    allows_http = {"allow_http": True} if endpoint.lower().startswith("http://") else {}
    return {"client_options": _CLIENT_OPTIONS | allows_http, "retry_config": _RETRIES}


def _first_of(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def _is_set(variable: str) -> bool:
    return _first_of(variable).lower() in ("true", "1", "yes", "on")
