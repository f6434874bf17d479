import json
import ssl
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hub.packages import commit, greeter, greeting, listed, release

ENTRY = '[[environment]]\nname = "{}"\nversion = "1"\nsource = "{}"\nsha256 = "' + "a" * 64 + '"\n'
TOKEN = "a-secret-for-the-hub"


def found(cli, *words):
    rows = json.loads(cli("search", *words, "--json")[1])["environments"]
    return [(row["name"], row["version"], row["registry"], row["hidden_by"]) for row in rows]


def test_the_first_registry_that_has_a_name_decides(tmp_path, acme, cli, untried):
    release(acme, "shop", "1.0", summary="Sell Things")
    release(tmp_path / "public", "shop", "9.0", tags=["things"])
    commit(tmp_path / "public")
    cli("registry", "add", "public", f"git+{(tmp_path / 'public').as_uri()}")
    assert found(cli, "THINGS") == [("shop", "1.0", "acme", None), ("shop", "9.0", "public", "acme")]
    assert found(cli, "game", "tac") == [("tic-tac-toe", "1.0.0", "bundled", None)]
    assert cli("install", "shop@9", "--yes")[0] == 2
    for options, expected in [([], "shop 1.0"), (["--registry", "public"], "shop 9.0")]:
        cli("install", "shop", "--yes", *options)
        assert greeting("shop") == expected
    cli("registry", "add", "public", f"git+{(tmp_path / 'public').as_uri()}", "--first")
    assert [row[2] for row in found(cli, "shop")] == ["public", "acme"]
    cli("registry", "remove", "public")
    assert [row[2] for row in found(cli, "shop")] == ["acme"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2\nnew = 1", "Upgrade envhub"),
        ("format = ", "not valid TOML"),
        ("<html></html>", "not valid TOML"),
        ("format = 1\n" + ENTRY.format("../shop", "x.whl"), "cannot name an environment"),
        ("format = 1\n" + ENTRY.format("eval", "x.whl"), "`envhub eval` is a command"),
        ("format = 1\n" + ENTRY.format("shop", "x.whl") * 2, "more than once"),
        ("format = 1\n" + ENTRY.format("shop", "git+https://host.example/x"), "its full `commit`"),
        ('format = 1\n[[environment]]\nname = "shop"\npath = "shop"', "only the bundled registry lists folders"),
        pytest.param("#" * 2**21, "over the limit", id="huge"),
    ],
)
def test_a_malformed_registry_is_refused_and_never_skipped_by_install(tmp_path, acme, cli, text, cause):
    cli("registry", "add", "later", release(tmp_path / "later", "shop"))
    (acme / "registry.toml").write_text(text)
    for command in (["install", "shop", "--yes"], ["registry", "add", "again", acme]):
        code, _, err = cli(*command)
        assert code == 2 and cause in err
    code, out, err = cli("search", "shop")
    assert code == 0 and "later" in out and cause in err
    assert "again" not in cli("registry")[1] and "shop" not in listed(cli)


def test_a_source_cannot_lead_out_of_its_registry(acme, cli):
    (acme / "registry.toml").write_text("format = 1\n" + ENTRY.format("shop", "../x-1-py3-none-any.whl"))
    code, _, err = cli("install", "shop", "--yes")
    assert code == 2 and "leads outside" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_registry_reads_as_windows_saves_it_and_its_text_stays_text(acme, cli, encoding):
    file = release(acme, "shop", summary="Caf\u00e9 \x1b[2J[bold]")
    text = file.read_text().replace(r"\e", r"\u001b")
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert "Caf\u00e9 \\x1b[2J[bold]" in cli("search", "shop")[1]


@pytest.mark.parametrize(
    "location",
    [
        "https://me:hunter22@host.example/registry.toml",
        "https://host.example/registry.toml?token=hunter22",
        "git+https://hunter22@host.example/hub.git",
        "http://host.example/registry.toml",
        "git+ext::sh -c true",
        "git+ssh://-oProxyCommand=true/hub",
        "git+file:///hub@--upload-pack=true",
    ],
)
def test_a_location_with_a_secret_or_an_option_is_refused_unvisited(cli, home, location):
    code, _, err = cli("registry", "add", "bad", location)
    assert code == 2 and "hunter22" not in err and not home.exists()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of the folder `site`, on an HTTPS server that wants a token."""

    class Private(SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.headers["Authorization"] == f"Bearer {TOKEN}" else self.send_error(401)

    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem -subj /CN=x"
    command = ["openssl", *make.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Private, directory=tmp_path / "site")) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_private_https_registry_installs_and_its_token_is_stored_nowhere(
    tmp_path, served, cli, home, monkeypatch, untried
):
    release(tmp_path / "site", "shop", source=greeter("'from the web'"))
    code, _, err = cli("registry", "add", "web", f"{served}/registry.toml")
    assert code == 2 and "status 401" in err and "--token-env" in err
    monkeypatch.setenv("HUB_ACCESS", TOKEN)
    assert cli("registry", "add", "web", f"{served}/registry.toml", "--token-env", "HUB_ACCESS")[0] == 0
    assert cli("install", "shop", "--yes")[0] == 0 and greeting("shop") == "from the web"
    assert not [file for file in home.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
    (tmp_path / "site/registry.toml").write_text("#" * 2**21)
    assert "over the limit" in cli("search")[2]
