"""A port beyond loopback opens only with the API key, mutual TLS or `--allow-anonymous`. No test here exposes one."""

import pytest
import trustme
from support.server import run_inferry, write_files

import inferry
from inferry.net.listener import Listener

#: It is reserved for documentation, so no machine has it. A server that accepts it goes on to fail to bind.
UNASSIGNED = "192.0.2.1"
HOST = f"--host={UNASSIGNED}"
GRPC_TLS = ("--grpc-server-cert={pem}", "--grpc-root-cert={ca}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("access"), {"m/model.py": "def predict(x: int) -> int: return x"})
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    return {"model": folder / "m", "ca": folder / "ca", "pem": folder / "pem"}


@pytest.mark.parametrize(
    ("flags", "variables", "refused"),
    [
        ([HOST], {}, "http"),
        ([], {"INFERRY_HOST": UNASSIGNED}, "http"),
        ([HOST], {"INFERRY_ADMIN_KEY": "a", "INFERRY_RUNNER_KEY": "b"}, "http"),
        ([HOST, "--tls-cert={pem}"], {}, "http"),
        ([HOST, "--allow-http=false"], {}, "grpc"),
        ([f"--http-address={UNASSIGNED}"], {}, "http"),
        ([f"--grpc-address={UNASSIGNED}"], {}, "grpc"),
        ([f"--metrics-address={UNASSIGNED}", "--metrics-port=0"], {}, "metrics"),
        ([HOST, "--grpc-use-ssl-mutual=true", *GRPC_TLS], {}, "http"),
        ([HOST, "--tls-cert={pem}", "--tls-client-ca={ca}", "--grpc-use-ssl=true", *GRPC_TLS], {}, "grpc"),
        ([HOST], {"INFERRY_API_KEY": "key"}, None),
        ([HOST], {"INFERRY_ALLOW_ANONYMOUS": "true"}, None),
        ([HOST, "--allow-anonymous"], {}, None),
        ([HOST, "--tls-cert={pem}", "--tls-client-ca={ca}"], {}, None),
        ([f"--grpc-address={UNASSIGNED}", "--grpc-use-ssl-mutual=true", *GRPC_TLS], {}, None),
    ],
)
def test_each_port_of_the_command_needs_its_own_protection(files, flags, variables, refused):
    flags = [flag.format_map(files) for flag in flags]
    result = run_inferry("serve", files["model"], "--http-port=0", "--grpc-port=0", *flags, env=variables)
    expected = f"the {refused} port on '{UNASSIGNED}' would be open" if refused else f"cannot listen on {UNASSIGNED}"
    assert (result.returncode, expected in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(("flags", "expected"), [((), "would be open"), (("--allow-anonymous",), "cannot listen")])
def test_a_runners_probes_need_the_flag_too(files, flags, expected):
    arguments = (files["model"], "--hub=grpc://127.0.0.1:1", "--runner-id=m", HOST, *flags)
    result = run_inferry("runner", *arguments, env={"INFERRY_RUNNER_KEY": "key"})
    assert (result.returncode, expected in result.stderr) == (1, True), result.stderr


def test_the_embedded_server_refuses_before_it_opens_a_port_and_goes_on_serving(files, monkeypatch):
    opened = []

    async def pretend(self, host, port, tls, reuse):
        opened.append(host)
        return port

    monkeypatch.setattr(Listener, "listen", pretend)
    with inferry.Server(files["model"]) as server:
        for host in ("0.0.0.0", "::", "", "0", "models.example"):
            with pytest.raises(inferry.InvalidInput, match="allow_anonymous=True"):
                server.listen(host)
        assert opened == []
        assert server.model("m").predict(x=1)["output"].tolist() == [1]
        for host in ("localhost", "::1", "127.0.0.2"):
            server.listen(host)
        server.listen("0.0.0.0", allow_anonymous=True)
        monkeypatch.setenv("INFERRY_API_KEY", "key")
        server.listen("::")
    assert opened[::2] == ["localhost", "::1", "127.0.0.2", "0.0.0.0", "::"]
