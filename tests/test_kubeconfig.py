"""What kubectl or Vault's CLI accepts, keywell accepts. What they refuse, it refuses plainly."""

import base64
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from cryptography.x509 import BasicConstraints

from fakes.issuer import Issuer
from fakes.server import Response
from fakes.tunnel import Tunnel
from harness.servers import Cluster
from harness.stack import Stack
from harness.tls import LOOPBACK, Authority, certificate, named, self_signed
from harness.tokens import Key
from harness.tools import environment, find, free_port
from harness.waiting import until

ISSUER = "kubeconfigs"
ADMIN = "CN=admin,O=system:masters"
KEY = Key.ec()
LIBRARY_TALK = re.compile(
    r"UnknownIssuer|CaUsedAsEndEntity|NotValidFor|BadSignature|UnsupportedCert|Expired(Context)?\b"
    r"|OtherError|invalid peer certificate|Invalid symbol|os error|ExitStatus|rustls|webpki"
)


def data(content):
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def hyphenated(fields):
    return {name.replace("_", "-"): value for name, value in fields.items() if value is not ...}


def is_plain_about(done, *causes):
    said = done.stdout + done.stderr
    assert all(re.search(cause, said) for cause in causes), said
    assert not LIBRARY_TALK.search(said), said
    assert "eyJ" not in said


@pytest.fixture(scope="module")
def certificates(cloud):
    """What the API server presents to a client that asks for each name."""
    return {
        "signed.test": cloud.authority.issue(KEY, named("signed.test")),
        "self-signed.test": self_signed(KEY, named("self-signed.test")),
        "misnamed-leaf.test": cloud.authority.issue(KEY, named("elsewhere.test")),
        "misnamed-self-signed.test": self_signed(KEY, named("elsewhere.test")),
        "expired-leaf.test": cloud.authority.issue(KEY, named("expired-leaf.test"), expired=True),
        "expired-self-signed.test": self_signed(KEY, named("expired-self-signed.test"), True),
    }


@pytest.fixture(scope="module")
def login(cloud):
    """Where the cluster's users sign in."""
    with Issuer(cloud.authority, Key.rsa()) as site:
        site.serve_discovery(token_endpoint=f"{site.name}/token")
        yield site


@pytest.fixture(scope="module")
def server(cloud, stack, login, certificates, tmp_path_factory):
    flags = [
        f"--client-ca-file={cloud.authority.path}",
        f"--oidc-issuer-url={login.name}",
        f"--oidc-ca-file={cloud.authority.path}",
        "--oidc-client-id=kubectl",
        "--oidc-groups-claim=groups",
    ]
    for host, pem in certificates.items():
        files = cloud.authority.serving(tmp_path_factory.mktemp("tls"), pem, KEY)
        flags.append(f"--tls-sni-cert-key={files.cert_path},{files.key_path}:{host}")
    with Cluster(cloud, stack.url(ISSUER), flags=flags) as server:
        stack.apply({"name": ISSUER}, server.jwks())
        yield server


@dataclass
class User:
    """Someone whose files are in `home`, and who runs commands in another folder."""

    stack: Stack
    server: Cluster
    certificates: dict[str, str]
    home: Path

    @property
    def authority(self):
        return self.stack.cloud.authority

    def config(self, user=None, **changes):
        """A kubeconfig that works, with changes to its cluster. `...` leaves a field out."""
        cluster = {
            "server": self.server.url,
            "certificate_authority_data": data(self.authority.pem),
        }
        user = user or {"token": self.server.admin_token}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": hyphenated(cluster | changes)}],
            "users": [{"name": "u", "user": hyphenated(user)}],
            "contexts": [{"name": "home", "context": {"cluster": "c", "user": "u"}}],
        }

    def pinning(self, host, pem=None):
        pem = pem or self.certificates[host]
        return self.config(tls_server_name=host, certificate_authority_data=data(pem))

    def with_certificate(self, key, version=3):
        pem = self.authority.issue_to_client(key, ADMIN, version)
        user = {"client_certificate_data": data(pem), "client_key_data": data(key.private_pem)}
        return self.config(user)

    def with_plugin(self, script, version="v1", **fields):
        self.write("bin/plugin", f"#!/bin/sh\n{script}\n").chmod(0o700)
        api = f"client.authentication.k8s.io/{version}"
        plugin = {"apiVersion": api, "command": "./bin/plugin", "interactiveMode": "Never"}
        return self.config({"exec": hyphenated(plugin | fields)})

    def write(self, name, content):
        content = yaml.safe_dump(content) if isinstance(content, dict) else content
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def use(self, config):
        """Takes one file's content, or a list of paths."""
        paths = config if isinstance(config, list) else [self.write("config", config)]
        self.env = {"HOME": str(self.home), "KUBECONFIG": ":".join(map(str, paths))}

    def kubectl(self):
        command = [find("kubectl"), "--context=home", "get", "--raw=/openid/v1/jwks"]
        options = {"env": self.stack.env | self.env, "cwd": self.stack.cloud.directory}
        return subprocess.run(command, input="", capture_output=True, text=True, **options)

    def kubectl_works(self):
        done = self.kubectl()
        assert self.server.key.kid in done.stdout, f"kubectl refuses: {done.stderr}"

    def push(self, code=0):
        return self.stack.cli("keys", "push", ISSUER, "--context", "home", env=self.env, code=code)


@pytest.fixture
def user(stack, server, certificates, tmp_path):
    return User(stack, server, certificates, tmp_path)


def credential(version="v1", **status):
    """The command with which a plugin answers."""
    reply = {"apiVersion": f"client.authentication.k8s.io/{version}", "kind": "ExecCredential"}
    return f"cat <<END\n{json.dumps(reply | {'status': status})}\nEND"


class Accepted(User):
    def v1_client_certificate(self):
        return self.with_certificate(Key.rsa(), version=1)

    def ec_client_certificate(self):
        return self.with_certificate(KEY)

    def the_servers_own_leaf(self):
        return self.config(certificate_authority_data=data(self.authority.cert_path.read_text()))

    def the_servers_own_self_signed_certificate(self):
        return self.pinning("self-signed.test")

    def tls_server_name(self):
        return self.config(tls_server_name="signed.test")

    def the_systems_authorities(self):
        return self.config(certificate_authority_data=...)

    def a_bundle_with_comments(self):
        other = self.certificates["self-signed.test"]
        bundle = f"# old\n{other}\nsubject=CN = new\n{self.authority.pem}".replace("\n", "\r\n")
        return self.config(certificate_authority_data=data(bundle))

    def wrapped_base64(self):
        config = self.with_certificate(KEY)
        for fields in (config["clusters"][0]["cluster"], config["users"][0]["user"]):
            for name in [name for name in fields if name.endswith("-data")]:
                fields[name] = base64.encodebytes(base64.b64decode(fields[name])).decode()
        return config

    def a_server_with_a_trailing_slash(self):
        return self.config(server=f"{self.server.url}/")

    def relative_paths(self):
        self.write("pki/ca.crt", self.authority.pem)
        self.write("pki/admin.crt", self.authority.issue_to_client(KEY, ADMIN))
        self.write("pki/admin.key", KEY.private_pem)
        user = {"client_certificate": "pki/admin.crt", "client_key": "./pki/admin.key"}
        return self.config(user, certificate_authority="pki/ca.crt", certificate_authority_data=...)

    def a_token_file(self):
        self.write("token", f"{self.server.admin_token}\n")
        return self.config({"tokenFile": "token"})

    def several_files_of_which_the_first_wins(self):
        first, second = self.config(), self.config({"token": "wrong"})
        self.write("b/token", self.server.admin_token)
        users = self.config({"tokenFile": "token"})["users"]
        del first["users"]
        files = {"a/config": first, "b/config": {"users": users}, "c/config": second}
        return [self.write(name, content) for name, content in files.items()]

    def a_missing_file_among_them(self):
        return [self.home / "absent", self.write("config", self.config())]

    def an_empty_file_and_an_empty_name_among_them(self):
        return [self.write("empty", ""), "", self.write("config", self.config())]

    def the_default_file(self):
        self.write(".kube/config", self.config())
        return []

    def a_plugin(self):
        env = [{"name": "TOKEN", "value": self.server.admin_token}]
        return self.with_plugin(credential(token="$TOKEN"), env=env)

    def an_older_plugin(self):
        script, args = credential("v1beta1", token="$1"), [self.server.admin_token]
        return self.with_plugin(script, "v1beta1", args=args, env=None, interactiveMode=...)

    def a_byte_order_mark_and_crlf(self):
        return yaml.safe_dump(self.config()).replace("\n", "\r\n").encode("utf-8-sig")

    def utf_16(self):
        return yaml.safe_dump(self.config()).replace("\n", "\r\n").encode("utf-16")

    def null_fields(self):
        user = {"token": self.server.admin_token, "exec": None, "client_key_data": None}
        config = self.config(user, extensions=None, proxy_url=None)
        config["users"].append({"name": "nobody", "user": None})
        config |= {"preferences": None, "current-context": None}
        nothing = dict.fromkeys(["clusters", "users", "contexts"])
        return [self.write("nothing", nothing), self.write("config", config)]

    def empty_fields(self):
        unset = ["client_certificate", "client_certificate_data", "client_key_data", "tokenFile"]
        user = {"token": self.server.admin_token} | dict.fromkeys([*unset, "username", "as"], "")
        config = self.config(user, certificate_authority="", proxy_url="", tls_server_name="")
        return config | {"preferences": {}, "current-context": ""}

    def other_contexts_that_are_broken(self):
        config = self.config() | {"current-context": "gone"}
        config["contexts"].append({"name": "half", "context": {"cluster": "", "user": "nobody"}})
        config["clusters"].append({"name": "old", "cluster": {"certificate-authority": "absent"}})
        return config


@pytest.mark.parametrize("case", [name for name in vars(Accepted) if not name.startswith("_")])
def test_what_kubectl_accepts_works(user, case):
    user.use(getattr(Accepted, case)(user))
    user.kubectl_works()
    assert user.server.key.kid in user.push().stdout


def test_a_plugins_v1_certificate_is_named(user):
    pem, key = user.authority.issue_to_client(KEY, ADMIN, 1), KEY.private_pem.decode()
    user.use(user.with_plugin(credential(clientCertificateData=pem, clientKeyData=key)))
    user.kubectl_works()
    assert "X.509 v1" in user.push(code=1).stderr


def test_a_file_that_only_kubectl_parses_works_once_kubectl_has_printed_it(user):
    config = user.config()
    config["contexts"].append({"name": "half", "context": {"user": "nobody"}})
    user.use(config)
    user.kubectl_works()
    _, *arguments = re.search(r"`(kubectl .*)`", user.push(code=1).stderr)[1].split()
    user.use(subprocess.check_output([find("kubectl"), *arguments], env=user.env))
    user.push()


@pytest.mark.parametrize("scheme", ["socks5", "http"])
def test_a_proxy_is_used_and_is_left_to_resolve_the_name(user, scheme):
    port = urlsplit(user.server.url).port
    with Tunnel(port) as tunnel:
        proxy = f"{scheme}://{tunnel.address}"
        user.use(user.config(server=f"https://localhost:{port}", proxy_url=proxy))
        for connect in (user.kubectl_works, user.push):
            connect()
            assert set(tunnel.hosts) == {"localhost"}
            tunnel.hosts.clear()


def test_a_proxy_that_is_down_is_named_without_its_password(user):
    user.use(user.config(proxy_url=f"socks5://me:hunter2@127.0.0.1:{free_port()}"))
    refusal = user.push(code=1)
    is_plain_about(refusal, "proxy is down")
    assert "hunter2" not in refusal.stderr


def test_an_authority_is_not_passed_over_for_insecure_skip(user):
    user.use(user.config(insecure_skip_tls_verify=True))
    assert user.kubectl().returncode != 0
    is_plain_about(user.push(code=1), "insecure-skip-tls-verify")


def test_no_proxy_is_honoured(user):
    with Tunnel(urlsplit(user.server.url).port) as tunnel:
        user.use(user.config())
        user.env |= {"HTTPS_PROXY": f"http://{tunnel.address}", "NO_PROXY": "127.0.0.1"}
        user.kubectl_works()
        user.push()
    assert tunnel.hosts == []


def test_an_expired_id_token_is_renewed_by_one_kubectl_call(user, login):
    fresh = login.token("kubectl", groups=["system:masters"])
    renewed = {"id_token": fresh, "access_token": "unused", "token_type": "Bearer"}
    login.pages["/id/token"] = Response.of(renewed)
    user.use(user.config({"token": fresh}))
    until(lambda: user.kubectl().returncode == 0, "the API server to trust the issuer")
    settings = {
        "idp-issuer-url": login.name,
        "client-id": "kubectl",
        "id-token": login.token("kubectl", groups=["system:masters"], lifetime=-600),
        "refresh-token": "still-good",
    }
    user.use(user.config({"auth_provider": {"name": "oidc", "config": settings}}))

    refused = user.push(code=1)
    user.kubectl_works()
    user.push()

    is_plain_about(refused, "expired", "kubectl", "renew")
    assert "still-good" not in refused.stderr


@pytest.mark.parametrize(
    ("host", "trusted", "cause"),
    [
        # The system trusts this server's CA, which does not count once the file names another.
        ("signed.test", "self-signed.test", "signed by|authority|CA"),
        ("self-signed.test", "signed.test", "signed by|self-signed|authority|CA"),
        ("signed.test", "misnamed-leaf.test", "signed by|authority|CA"),
        ("misnamed-leaf.test", None, "name"),
        ("misnamed-self-signed.test", None, "name"),
        ("expired-leaf.test", None, "expired"),
        ("expired-self-signed.test", None, "expired"),
    ],
)
def test_a_certificate_that_kubectl_refuses_is_refused(user, host, trusted, cause):
    user.use(user.pinning(host, user.certificates.get(trusted)))
    assert "x509" in user.kubectl().stderr
    refused = user.push(code=1)
    refused.stderr = refused.stderr.replace(host, "HOST")
    is_plain_about(refused, "certificate", cause)


@pytest.mark.parametrize(
    ("script", "fields", "cause"),
    [
        ("", {"command": "absent-login"}, "absent-login"),
        (credential(token="s3cret") + "\necho 'sign in first' >&2; exit 3", {}, "bin/plugin"),
        ("echo s3cret", {}, "bin/plugin"),
        ("""echo '{"status": "s3cret"}'""", {}, "bin/plugin"),
    ],
    ids=["missing", "failing", "not-json", "wrong-json"],
)
def test_a_broken_plugin_is_named_and_its_output_is_not_shown(user, script, fields, cause):
    user.use(user.with_plugin(script, **fields))
    assert "getting credentials" in user.kubectl().stderr
    refused = user.push(code=1)
    assert "s3cret" not in refused.stdout + refused.stderr
    is_plain_about(refused, cause)


class TestVault:
    @pytest.fixture
    def connect(self, stack, vault, issuer, tmp_path):
        """Runs Vault's CLI and then keywell, with the same settings."""

        def run(*flags, code=0, **settings):
            env = environment(tmp_path, VAULT_TOKEN=vault.token, VAULT_MAX_RETRIES="0", **settings)
            theirs = [flag.replace("--ca=", "-ca-cert=") for flag in flags]
            done = subprocess.run([find("vault"), "auth", "list", *theirs], env=env, timeout=60)
            assert (done.returncode == 0) == (code == 0)
            ours = ["connect", "vault", "--with-secret", "--name", issuer, *flags]
            ours += ["--issuer-ca", stack.cloud.authority.path]
            return stack.cli(*ours, stdin=vault.token, env=settings, code=code)

        return run

    @pytest.fixture
    def register(self, stack, issuer):
        """Shows that the functions too can use what was stored."""
        web = {"serviceAccount": "apps/web", "vault": {"connection": issuer}}
        return lambda: stack.apply({"name": issuer, "identities": {"web": web}}, Key.ec().jwks)

    @pytest.fixture
    def serve(self, cloud, vault, tmp_path):
        def front(pem):
            files = cloud.authority.serving(tmp_path, pem, KEY)
            return cloud.proxy.front("vault", vault.address, files), f"--ca={files.cert_path}"

        return front

    def test_the_servers_own_certificate_is_taken_as_its_ca(self, serve, connect, register):
        url, flag = serve(self_signed(KEY, LOOPBACK))
        connect(flag, VAULT_ADDR=url)
        register()

    @pytest.mark.parametrize(
        ("hosts", "expired", "cause"),
        [(named("elsewhere.test"), False, "name"), (LOOPBACK, True, "expired")],
        ids=["misnamed", "lapsed"],
    )
    def test_but_is_still_checked(self, serve, connect, hosts, expired, cause):
        url, flag = serve(self_signed(KEY, hosts, expired))
        is_plain_about(connect(flag, VAULT_ADDR=url, code=1), "certificate", cause)

    @pytest.mark.parametrize("flaw", ["expired", "not a CA"])
    def test_a_given_certificate_vouches_only_while_it_is_a_ca(
        self, serve, connect, tmp_path, flaw
    ):
        signer = Key.ec()
        is_expired = flaw == "expired"
        root = certificate(signer, signer, (BasicConstraints(is_expired, None),), is_expired)
        (tmp_path / "root.pem").write_text(root)
        url, _ = serve(certificate(KEY, signer, (LOOPBACK,), False))
        is_plain_about(connect(f"--ca={tmp_path}/root.pem", VAULT_ADDR=url, code=1), "trusted CA")

    def test_a_bundle_too_large_for_ssm_is_named(self, cloud, stack, vault, tmp_path):
        (tmp_path / "bundle.pem").write_text(cloud.authority.pem * 50)
        env = {"VAULT_ADDR": vault.url, "VAULT_CACERT": str(tmp_path / "bundle.pem")}
        is_plain_about(stack.cli("connect", "vault", env=env, code=1), "VAULT_CACERT", "8 KB")

    def test_vault_cacert(self, cloud, vault, connect, register, tmp_path):
        private = Authority(tmp_path / "tls")
        url = cloud.proxy.front("vault", vault.address, private)
        refused = connect(VAULT_ADDR=url, code=1)
        connect(VAULT_ADDR=url, VAULT_CACERT=str(private.path))
        register()
        is_plain_about(refused, "certificate", "--ca")

    def test_vault_namespace(self, cloud, vault, connect, register):
        def is_outside(call):
            return call.request.headers.get("x-vault-namespace", "").strip("/") != "admin"

        with cloud.proxy.fail(403, service="vault", where=is_outside):
            ca = f"--ca={cloud.authority.path}"
            connect(ca, VAULT_ADDR=vault.url, VAULT_NAMESPACE="admin")
            register()

    def test_empty_settings_are_unset(self, cloud, vault, connect):
        ca = f"--ca={cloud.authority.path}"
        connect(ca, VAULT_ADDR=vault.url, VAULT_NAMESPACE="", VAULT_CACERT="")
