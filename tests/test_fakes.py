"""The fakes refuse what the real services refuse. Every scenario leans on that."""

import time
from datetime import datetime

import pytest

from fakes.grafana import Grafana
from fakes.server import Response, Server
from fakes.tailscale import Tailscale
from fakes.tailscale_policy import DEFAULT, INITIAL
from harness.tls import Authority
from harness.tokens import Key
from harness.tools import http_session

IDENTITY = {
    "keyType": "federated",
    "issuer": "https://issuer.example",
    "subject": "system:serviceaccount:ns:*",
    "scopes": ["dns"],
}


class Client:
    def __init__(self, fake, base, token):
        self.base = fake.url + base
        self.http = http_session(fake.authority.path)
        self.headers = {"authorization": f"Bearer {token}"}

    def __call__(self, method, path, headers=None, **options):
        headers = self.headers | (headers or {})
        return self.http.request(method, self.base + path, headers=headers, timeout=30, **options)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("fakes") / "tls")


@pytest.fixture
def tailnet(authority):
    with Tailscale(authority) as fake:
        yield fake


def log_in(tailnet, **options):
    connection = tailnet.connection(**options)
    form = {"client_id": connection["clientId"], "client_secret": connection["clientSecret"]}
    token = Client(tailnet, "/api/v2", "")("POST", "/oauth/token", data=form).json()["access_token"]
    return Client(tailnet, "/api/v2/tailnet/-", token)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"description": "a:b"}, 400, "invalid characters"),
        ({"scopes": []}, 400, "scopes cannot be empty"),
        ({"scopes": ["nope"]}, 400, "invalid scopes"),
        ({"scopes": ["users"]}, 403, "actor cannot set scopes: [users]"),
        ({"scopes": ["auth_keys"]}, 400, "must specify one or more tags"),
        ({"tags": ["tag:undefined"]}, 400, "[tag:undefined] are invalid or not permitted"),
        ({"tags": ["tag:theirs"]}, 400, "[tag:theirs] are invalid or not permitted"),
        ({"issuer": "http://issuer.example"}, 400, "must have an issuer"),
        ({"customClaimRules": {"iss": "x"}}, 400, 'cannot use "iss"'),
        ({"keyType": None}, 400, "exactly one capability"),
    ],
)
def test_tailscale_refuses_a_bad_identity(tailnet, change, status, message):
    tailnet.policy = '{"tagOwners": {"tag:keywell": [], "tag:theirs": ["autogroup:admin"]}}'
    reply = log_in(tailnet)("POST", "/keys", json=IDENTITY | change)
    assert reply.status_code == status
    assert message in reply.json()["message"]
    assert tailnet.identities() == []


def test_tailscale_cuts_descriptions_lists_little_and_deletes_softly(tailnet):
    api = log_in(tailnet)
    made = api("POST", "/keys", json=IDENTITY | {"description": "d" * 60}).json()
    assert (made["description"], made["audience"]) == ("d" * 50, f"api.tailscale.com/{made['id']}")
    [listed] = api("GET", "/keys?all=true").json()["keys"]
    assert "issuer" not in listed
    assert api("GET", "/keys").json()["keys"] == []
    assert log_in(tailnet, scopes=["dns"])("GET", f"/keys/{made['id']}").status_code == 404

    assert "description" not in api("PUT", f"/keys/{made['id']}", json=IDENTITY).json()
    assert [api("DELETE", f"/keys/{made['id']}").status_code for _ in range(2)] == [200, 200]
    assert api("GET", f"/keys/{made['id']}").json()["invalid"] is True
    assert api("GET", "/keys?all=true").json()["keys"] == []


def test_tailscale_guards_the_policy_file(tailnet):
    api = log_in(tailnet)
    read = api("GET", "/acl")
    assert read.text == INITIAL
    current = {"if-match": read.headers["etag"]}
    assert api("POST", "/acl", current, data='{"typo": []}').status_code == 400
    assert api("POST", "/acl/validate", data='{"typo": []}').json()["message"]
    assert api("POST", "/acl", current, data='{"hosts": {"a//b": "c",}, /* d */}').ok
    assert api("POST", "/acl", current, data=INITIAL).status_code == 412
    assert api("POST", "/acl").text == DEFAULT


def test_tailscale_exchanges_only_a_token_that_passes_every_check(tailnet, authority):
    key = Key.ec()

    def serve(request):
        if request.path == "/keys":
            return Response(200, key.jwks)
        return Response.of({"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"})

    with Server(authority, serve) as issuer:
        rules = {"issuer": issuer.url, "customClaimRules": {'"k8s.io".pod': "web-*"}}
        identity = tailnet.create_identity(**IDENTITY | rules)
        good = {
            "iss": issuer.url,
            "sub": "system:serviceaccount:ns:app",
            "aud": identity["audience"],
            "exp": int(time.time()) + 600,
            "k8s.io": {"pod": "web-1"},
        }
        assert tailnet.exchange(identity["id"], key.sign(good)).json()["scope"] == "dns"
        wrong = {"iss": "https://x", "sub": "x", "aud": "x", "exp": 1, "k8s.io": {"pod": "db"}}
        tokens = [key.sign(good | {claim: value}) for claim, value in wrong.items()]
        tokens.append(Key.ec().sign(good))
        tokens.append(f"{key.sign(good).rpartition('.')[0]}.{tokens[0].rpartition('.')[2]}")
        assert {tailnet.exchange(identity["id"], token).status for token in tokens} == {403}
        tailnet.delete_identity(identity["id"])
        assert tailnet.exchange(identity["id"], key.sign(good)).status == 401


def test_grafana_keeps_names_unique_and_tokens_tied_to_their_account(authority):
    with Grafana(authority) as grafana:
        api = Client(grafana, "/api/serviceaccounts", grafana.connection()["token"])
        one, two = (api("POST", "", json={"name": name}).json()["id"] for name in ("A b", "c"))
        clash = api("POST", "", json={"name": "a-b"})
        assert clash.json()["messageId"] == "serviceaccounts.ErrAlreadyExists"

        key = api("POST", f"/{one}/tokens", json={"name": "t", "secondsToLive": 600}).json()["key"]
        [token] = api("GET", f"/{one}/tokens").json()
        assert 0 < datetime.fromisoformat(token["expiration"]).timestamp() - time.time() <= 600
        assert api("POST", f"/{two}/tokens", json={"name": "t"}).status_code == 400
        assert api("DELETE", f"/{two}/tokens/{token['id']}").status_code == 404
        assert Client(grafana, "/api/serviceaccounts", key)("GET", "/search").status_code == 403

        assert grafana.whoami(key)["id"] == one
        api("PATCH", f"/{one}", json={"isDisabled": True})
        assert grafana.whoami(key) is None
