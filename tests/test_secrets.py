"""Being allowed to read SSM is not enough to read a secret that keywell keeps there."""

import json
from contextlib import suppress

import pytest
from botocore.exceptions import ClientError

from fakes.grafana import Grafana
from fakes.issuer import KEYS, Issuer
from harness.stack import FunctionError
from harness.tokens import Key


@pytest.fixture(scope="module")
def stack(cloud):
    """A stack of its own, since only a full sweep moves a secret."""
    return cloud.create("hush", ExtraParameterPrefix="/hush-extra")


@pytest.fixture(scope="module")
def grafana(cloud, stack):
    with Grafana(cloud.authority) as fake:
        cloud.proxy.watch(fake)
        yield fake


@pytest.fixture(scope="module")
def reader(cloud):
    """As an instance with AmazonSSMManagedInstanceCore, or a person with ReadOnlyAccess."""
    return cloud.aws.as_new_role("ssm-reader", "ssm:Get*", "ssm:Describe*")


@pytest.fixture(scope="module")
def decrypter(cloud):
    return cloud.aws.as_new_role("ssm-decrypter", "ssm:*", "kms:*")


def readable(stack, aws):
    """All that a session can decrypt of the stack's parameters, by every call and version."""
    seen, ssm = [], aws.ssm

    def attempt(call, **arguments):
        try:
            seen.append(call(**arguments, WithDecryption=True))
        except ClientError as error:
            seen.append(error.response["Error"])

    for root in ("/hush", "/hush-extra"):
        for name in (f"{root}/{relative}" for relative in stack.parameters(root)):
            attempt(ssm.get_parameter, Name=name)
            attempt(ssm.get_parameters, Names=[name])
            attempt(ssm.get_parameter_history, Name=name)
            attempt(ssm.get_parameters_by_path, Path=name.rpartition("/")[0])
            for version in history(stack, name):
                attempt(ssm.get_parameter, Name=f"{name}:{version['Version']}")
    return str(seen)


def history(stack, name):
    return stack.aws.ssm.get_parameter_history(Name=name, WithDecryption=True)["Parameters"]


def labels(stack, name):
    tags = stack.aws.ssm.list_tags_for_resource(ResourceType="Parameter", ResourceId=name)
    return tags["TagList"], history(stack, name)[-1]["Description"]


def store(stack, name, value, **options):
    """Under SSM's default key, as a person or the format 1 release does."""
    stack.aws.ssm.put_parameter(
        Name=name, Value=value, **{"Type": "SecureString", "Description": "ours"} | options
    )


def dashboards(issuer, connection, **settings):
    app = {
        "serviceAccount": "apps/web",
        "aws": {},
        "grafana": {"connection": connection} | settings,
    }
    return {"name": issuer, "identities": {"web": app}}


def test_stored_connections_move_with_all_their_versions(
    cloud, stack, grafana, reader, decrypter, issuer
):
    old, current, plain = (grafana.connection() for _ in range(3))
    name, tags = f"/hush/connections/{issuer}", [{"Key": "owner", "Value": "platform"}]
    store(stack, name, json.dumps(old), Tags=tags)
    store(stack, name, json.dumps(current), Overwrite=True)
    store(stack, f"{name}-plain", json.dumps(plain), Type="String")
    # Its secret is in an old version only.
    vault = {"party": "vault", "url": cloud.proxy.url}
    stack.connect(f"{issuer}-vault", vault | {"token": "hvs.superseded"})
    stack.connect(f"{issuer}-vault", vault)
    stack.connect(f"{issuer}-ts", {"party": "tailscale", "clientSecret": "tskey-client-x"})

    key = Key.ec()
    with Issuer(cloud.authority, key) as cluster:
        cluster.pages["/openid/v1/jwks"] = cluster.pages[KEYS]
        source = {"url": cluster.url, "token": "reads-the-keys"}
        stack.connect(issuer, source, kind="key-sources")
        stack.apply(dashboards(issuer, issuer) | {"keys": {"source": "url"}})
        secrets = [each["token"] for each in (old, current, plain, source)]
        secrets += ["hvs.superseded", "tskey-client-x"]
        exposed = readable(stack, reader)
        assert all(secret in exposed for secret in secrets)

        stack.sweep()
        exposed = readable(stack, reader) + readable(stack, decrypter)
        assert [secret for secret in secrets if secret in exposed] == []
        assert stack.url(issuer) in exposed
        assert labels(stack, name) == (tags, "ours")
        assert json.loads(history(stack, name)[-1]["Value"]) == current

        cluster.requests.clear()
        with cloud.proxy.record() as calls:
            stack.sweep()
        assert stack.status(issuer)["ready"]
        assert cluster.requests[0].headers["authorization"] == "Bearer reads-the-keys"
        assert [str(call) for call in calls if call.service in ("ssm", "kms") and call.write] == []
        stack.destroy(issuer)


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_in_a_move_loses_nothing(cloud, stack, grafana, reader, issuer, writes):
    connection, name = grafana.connection(), f"/hush/connections/{issuer}"
    tags = [{"Key": "owner", "Value": "platform"}]
    store(stack, name, json.dumps(connection), Tags=tags)
    crash = cloud.proxy.kill(service="ssm", write=True, target=name, skip=writes)
    with crash as fault, suppress(FunctionError):
        stack.invoke("register")
    assert fault.hits
    with cloud.proxy.fail(service="ssm", write=True, target=name):
        stack.apply(dashboards(issuer, issuer), Key.ec().jwks)

    stack.invoke("register")
    assert json.loads(history(stack, name)[-1]["Value"]) == connection
    assert labels(stack, name) == (tags, "ours")
    assert connection["token"] not in readable(stack, reader)


def test_a_move_leaves_the_name_alone_for_as_long_as_ssm_asks(cloud, stack, grafana, issuer):
    name = f"/hush/connections/{issuer}"
    store(stack, name, json.dumps(grafana.connection()), Tags=[{"Key": "real-time", "Value": ""}])
    with cloud.proxy.record() as calls:
        stack.invoke("register")
    deleted, created = (call for call in calls if call.write and call.target == name)
    assert (deleted.operation, created.operation) == ("DeleteParameter", "PutParameter")
    assert created.ended - deleted.ended > 30


def test_a_move_leaves_no_copy_and_undoes_no_deletion(cloud, stack, grafana, issuer):
    kept, deleted = f"{issuer}-kept", f"{issuer}-deleted"
    for name in (kept, deleted):
        stack.connect(name, grafana.connection())
    stuck = cloud.proxy.fail(403, operation="DeleteParameter", target=f"{kept}.moving")
    with stuck, suppress(FunctionError):
        stack.invoke("register")
    assert f"{kept}.moving" in stack.parameters("/hush/connections")
    stack.aws.ssm.delete_parameter(Name=f"/hush/connections/{deleted}")
    stack.invoke("register")
    assert [name for name in stack.parameters("/hush/connections") if issuer in name] == [kept]


def test_a_token_opens_only_with_the_key(stack, grafana, reader, decrypter, issuer):
    key, name = Key.ec(), f"/hush-extra/{issuer}"
    stack.connect(issuer, grafana.connection())
    status = stack.apply(dashboards(issuer, issuer, parameters={"token": name}), key.jwks)
    workload = stack.aws.assume_with_token(
        status["outputs"]["web"]["aws"]["role-arn"],
        key.token(status["url"], "apps/web", "sts.amazonaws.com"),
    )

    def token():
        return workload.ssm.get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]

    first = token()
    assert grafana.whoami(first)
    assert first not in readable(stack, reader)
    assert first in readable(stack, decrypter)

    # As the format 1 release left it.
    tags, _ = labels(stack, name)
    stack.aws.ssm.delete_parameter(Name=name)
    store(stack, name, first, Tags=tags)
    assert first in readable(stack, reader)
    with stack.cloud.proxy.fail(400, "InvalidKeyId", operation="PutParameter", target=name):
        stack.sweep(issuer)
    assert token() == first
    stack.sweep(issuer)
    second, exposed = token(), readable(stack, reader)
    assert second != first
    assert grafana.whoami(second)
    assert first not in exposed
    assert second not in exposed


def test_the_key_is_found_again_without_its_alias(stack):
    arn = stack.invoke("register", {"secretsKey": True})
    stack.aws.kms.delete_alias(AliasName="alias/hush/secrets")
    stack.restart("register")
    assert stack.invoke("register", {"secretsKey": True}) == arn
    assert stack.aws.kms.describe_key(KeyId="alias/hush/secrets")["KeyMetadata"]["Arn"] == arn
