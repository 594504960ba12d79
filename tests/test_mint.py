"""`mint`, through its function URL."""

import base64
import hmac
import json
import time
from dataclasses import dataclass

import jwt
import pytest

from fakes.oidc import verify
from fakes.server import Response, Server
from harness.minting import exchange, mint
from harness.tokens import Key, jwks
from harness.waiting import until

POD = "crossplane-system/provider-terraform-bb61cbfc5270"
ENTRA = "api://AzureADTokenExchange"


class Outsider:
    """An issuer that keywell does not host."""

    def __init__(self, authority):
        self.keys, self.fetches, self.is_down = [Key.rsa()], 0, False
        self.server = Server(authority, self.serve)
        self.url = self.server.url

    def serve(self, request):
        if request.path == "/keys":
            return Response(200, jwks(*self.keys))
        self.fetches += 1
        document = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        return Response(404) if self.is_down else Response.of(document)


@dataclass
class Issuer:
    name: str
    url: str
    cluster_url: str
    key: Key
    spare_key: Key
    outsiders: dict[str, Outsider]
    by_url: list[Key]

    def token(self, account=POD, key=None, **claims):
        return (key or self.key).token(self.cluster_url, account, self.url, **claims)


@pytest.fixture(scope="module")
def ci(stack):
    key, spare_key = Key.rsa(), Key.ec("ES384")
    cluster = stack.apply({"name": "mint-cluster"}, jwks(key, spare_key))
    outsiders = {name: Outsider(stack.cloud.authority) for name in ("steady", "down")}
    outsiders["down"].is_down = True
    providers = {
        "from": "mint-cluster",
        "when": {"sub": "system:serviceaccount:*:provider-*"},
        "subject": "crossplane:{/kubernetes.io/namespace}",
        "audiences": [ENTRA, "vault"],
        "ttl": "15m",
    }
    admin = {"when": {"sub": "system:serviceaccount:ops:admin"}, "subject": "crossplane:admin"}
    rules = {"providers": providers, "admin": providers | admin}
    rules |= {name: providers | {"from": outsider.url} for name, outsider in outsiders.items()}
    by_url = [Key.ec(), Key.ec("ES512"), Key.ec()]
    rules["by-url"] = providers | {"from": stack.apply({"name": "mint-url"}, jwks(*by_url))["url"]}
    keys = {"source": "kms", "algorithm": "ES256", "publishAhead": "1s"}
    stack.apply({"name": "mint-ci", "cacheFor": "1s", "keys": keys, "mint": rules}, ready=False)
    url = stack.wait("mint-ci")["url"]
    with outsiders["steady"].server, outsiders["down"].server:
        yield Issuer("mint-ci", url, cluster["url"], key, spare_key, outsiders, by_url)


def forged(ci, algorithm, secret):
    """A token with good claims, under a header that a careless verifier would believe."""
    header = json.dumps({"alg": algorithm, "kid": ci.key.kid}).encode()
    message = f"{jwt.utils.base64url_encode(header).decode()}.{ci.token().split('.')[1]}"
    signature = secret and hmac.digest(secret, message.encode(), "sha256")
    return f"{message}.{jwt.utils.base64url_encode(signature).decode()}"


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def without(ci, claim):
    return ci.key.sign(
        {name: value for name, value in claims_of(ci.token()).items() if name != claim}
    )


def in_namespace(ci, namespace):
    return ci.token(**{"kubernetes.io": {"namespace": namespace}})


def last_cause(stack):
    stack.settle()
    return [record for record in stack.logs("mint") if "cause" in record][-1]["cause"]


def test_a_pod_with_a_hashed_name_gets_a_stable_subject(stack, ci):
    reply = exchange(stack, ci.name, ci.token(admin=True), audience="vault")
    body = reply.json()
    token = body.pop("access_token")
    assert body == {
        "issued_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_type": "N_A",
        "expires_in": 900,
    }
    assert reply.headers["Cache-Control"] == "no-store"

    claims = verify(token, ci.url, "vault", stack.cloud.authority.client_context())
    assert (claims["sub"], claims["aud"]) == ("crossplane:crossplane-system", "vault")
    assert claims["exp"] - claims["iat"] == 900
    assert set(claims) == {"iss", "sub", "aud", "iat", "nbf", "exp", "jti"}
    assert claims_of(mint(stack, ci.name, ci.token()))["aud"] == ENTRA

    stack.settle()
    (record,) = [record for record in stack.logs("mint") if record.get("jti") == claims["jti"]]
    assert record["caller"] == f"system:serviceaccount:{POD.replace('/', ':')}"
    assert not any("eyJ" in line for line in stack.log_lines("mint"))


def test_a_cluster_whose_clock_runs_a_little_ahead_is_served(stack, ci):
    assert exchange(stack, ci.name, ci.token(nbf=int(time.time()) + 20)).status_code == 200


BAD_TOKENS = {
    "alg none": (lambda ci: forged(ci, "none", b""), "`alg`"),
    "hmac": (lambda ci: forged(ci, "HS256", ci.key.public_pem), "`alg`"),
    "not a jwt": (lambda ci: "a.b.c", "not a signed JWT"),
    "unknown key": (lambda ci: ci.token(key=Key.ec()), "no ES256 key"),
    "wrong signature": (
        lambda ci: Key.rsa().sign(claims_of(ci.token()), kid=ci.key.kid),
        "signature",
    ),
    "own key in header": (
        lambda ci: (key := Key.rsa()).sign(claims_of(ci.token()), kid=ci.key.kid, jwk=key.jwk),
        "signature",
    ),
    "critical header": (lambda ci: ci.key.sign(claims_of(ci.token()), crit=["x"], x=1), "critical"),
    "wrong audience": (lambda ci: ci.token(aud=["sts.amazonaws.com"]), "audience"),
    "no audience": (lambda ci: without(ci, "aud"), "no `aud`"),
    "expired": (lambda ci: ci.token(lifetime=0), "expired"),
    "no expiry": (lambda ci: without(ci, "exp"), "no `exp`"),
    "not yet valid": (lambda ci: ci.token(nbf=int(time.time()) + 300), "`nbf`"),
    "issuer in no rule": (lambda ci: ci.token(iss=f"{ci.cluster_url}/"), "no rule takes"),
    "key of another rule": (
        lambda ci: ci.token(key=ci.outsiders["steady"].keys[0]),
        "no RS256 key",
    ),
    "issuer is down": (lambda ci: ci.token(iss=ci.outsiders["down"].url), "could not be fetched"),
    "no rule matches": (lambda ci: ci.token("apps/web"), "no rule matches"),
    "separator in claim": (lambda ci: in_namespace(ci, "a:b"), "not plain"),
    "wildcard in claim": (lambda ci: in_namespace(ci, "*"), "not plain"),
    "claim is missing": (lambda ci: without(ci, "kubernetes.io"), "missing"),
    "another rule's subject": (lambda ci: in_namespace(ci, "admin"), "rule admin"),
}


@pytest.mark.parametrize(("make", "cause"), BAD_TOKENS.values(), ids=BAD_TOKENS)
def test_only_the_log_says_why_a_token_is_refused(stack, ci, make, cause):
    baseline = exchange(stack, "no-such-issuer", ci.token())
    with stack.cloud.proxy.record() as calls:
        reply = exchange(stack, ci.name, make(ci))
    assert (reply.status_code, reply.json()["error"]) == (400, "invalid_request")
    assert reply.text == baseline.text
    assert cause in last_cause(stack)
    assert not [call for call in calls if call.operation == "Sign"]


@pytest.mark.parametrize(
    ("form", "error", "description"),
    [
        ({"grant_type": "client_credentials"}, "unsupported_grant_type", "token-exchange"),
        ({"grant_type": None}, "invalid_request", "grant_type is missing"),
        ({"subject_token": ""}, "invalid_request", "subject_token is missing"),
        ({"subject_token_type": "saml2"}, "invalid_request", "subject_token_type"),
        ({"actor_token": "x"}, "invalid_request", "actor_token"),
        ({"audience": ["vault", ENTRA]}, "invalid_request", "repeated"),
        ({"audience": "sts.amazonaws.com"}, "invalid_target", "audience"),
    ],
)
def test_a_malformed_request_is_told_what_is_wrong(stack, ci, form, error, description):
    reply = exchange(stack, ci.name, ci.token(), **form)
    assert (reply.status_code, reply.json()["error"]) == (400, error)
    assert description in reply.json()["error_description"]


def test_an_oversized_token_is_refused_though_it_is_valid(stack, ci):
    assert exchange(stack, ci.name, ci.token(padding="x" * 10_000)).ok
    for size in (13_000, 500_000):
        reply = exchange(stack, ci.name, ci.token(padding="x" * size))
        assert (reply.status_code, "too large" in reply.text) == (400, True)


def test_only_a_form_posted_to_the_token_path_is_read(stack, ci):
    http, base = stack.cloud.http, stack.outputs["MintUrl"]
    assert http.get(f"{base}{ci.name}/token").status_code == 405
    assert http.post(f"{base}{ci.name}/other").status_code == 404
    assert http.post(f"{base}{ci.name}/token", json={}).status_code == 400
    assert stack.invoke("mint", {"issuer": ci.name})["statusCode"] == 400


def test_an_authorizer_in_the_event_proves_nothing(stack, ci):
    request = exchange(stack, ci.name, forged(ci, "none", b"")).request
    administrator = {"iam": {"userArn": "arn:aws:iam::111122223333:root"}}
    event = {
        "rawPath": f"/{ci.name}/token",
        "headers": {"content-type": request.headers["Content-Type"]},
        "requestContext": {"http": {"method": "POST"}, "timeEpoch": 0, "authorizer": administrator},
        "body": base64.b64encode(request.body.encode()).decode(),
        "isBase64Encoded": True,
    }
    assert "is not accepted" in stack.invoke("mint", event)["body"]


def test_a_warm_request_makes_one_call(stack, ci):
    def calls_of_a_request():
        with stack.cloud.proxy.record() as calls:
            mint(stack, ci.name, ci.token())
        return [(call.service, call.operation) for call in calls if call.function == "mint"]

    # Once in five seconds a request also reads, of each of the two issuers, the three copies of
    # the keyring and the list of revocations.
    sign, reads = [("kms", "Sign")], [("s3", "GetObject")] * 3 + [("s3", "ListObjectVersions")]
    seen = [calls_of_a_request() for _ in range(5)]
    assert sign in seen
    assert all(sorted(calls) in [sorted(sign + reads * n) for n in range(3)] for calls in seen), (
        seen
    )


def test_unknown_key_ids_do_not_hammer_an_outside_issuer(stack, ci):
    outsider, started = ci.outsiders["steady"], time.monotonic()

    def answer(key):
        return exchange(stack, ci.name, key.token(outsider.url, POD, ci.url))

    assert answer(outsider.keys[0]).ok
    assert {answer(Key.ec()).status_code for _ in range(30)} == {400}

    outsider.keys.append(Key.ec())
    until(lambda: answer(outsider.keys[1]).ok, "the issuer's new key to be fetched", interval=0.5)
    assert 2 <= outsider.fetches <= 1 + (time.monotonic() - started) // 10


def test_a_revoked_key_of_the_cluster_gets_no_token(stack, ci):
    token = ci.token(key=ci.spare_key)
    assert exchange(stack, ci.name, token).ok
    # Not even a public bucket that cannot be written delays it.
    with stack.cloud.proxy.fail(function="publish", target="mint-cluster/openid", write=True):
        stack.upload("mint-cluster", f"revoke/{ci.spare_key.kid}")
        until(
            lambda: exchange(stack, ci.name, token).status_code == 400, "the refusal", interval=0.5
        )
        assert ci.spare_key.kid in {key["kid"] for key in stack.served_keys("mint-cluster")}
        stack.settle()
    stack.sweep("mint-cluster")
    assert exchange(stack, ci.name, ci.token()).ok


def test_a_revocation_counts_as_soon_where_a_rule_names_the_cluster_by_url(stack, ci):
    good, _, leaked = (key.token(stack.url("mint-url"), POD, ci.url) for key in ci.by_url)
    assert exchange(stack, ci.name, leaked).ok
    stack.upload("mint-url", f"revoke/{ci.by_url[2].kid}")
    stack.settle()

    def is_refused():
        return exchange(stack, ci.name, leaked).status_code == 400

    until(is_refused, "the refusal", timeout=8, interval=0.5)
    assert exchange(stack, ci.name, good).ok


def test_a_token_signed_with_es512_is_traded(stack, ci):
    key = ci.by_url[1]
    token = key.token(stack.url("mint-url"), POD, ci.url)
    assert claims_of(mint(stack, ci.name, token))["sub"] == "crossplane:crossplane-system"
    forgery = Key.ec("ES512").sign(claims_of(token), kid=key.kid)
    assert exchange(stack, ci.name, forgery).status_code == 400
    assert "signature" in last_cause(stack)


def test_a_failure_of_kms_is_a_503(stack, ci):
    with stack.cloud.proxy.fail(400, "AccessDeniedException", operation="Sign") as fault:
        reply = exchange(stack, ci.name, ci.token())
    assert (reply.status_code, reply.json()["error"]) == (503, "temporarily_unavailable")
    assert "arn:" not in reply.text
    assert "AccessDeniedException" in last_cause(stack)
    assert len(fault.hits) <= 2
