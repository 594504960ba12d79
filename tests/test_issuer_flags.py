"""The snippets that change an API server's issuer, used just as their headers say.

Real kubeadm and a real API server take kubeadm's two. Of the others only the shape is checked.
"""

import base64
import json
import re
import shutil

import pytest
import yaml

from harness.kubeadm import KubeadmCluster
from harness.servers import Cluster
from harness.tokens import Key

ISSUER = "flags"
OLD = "https://kubernetes.default.svc.home.lan"
FLAG = "service-account-issuer"
# This sorts before the tests' issuers, which are on 127.0.0.1, and OLD sorts after them.
EARLY = "https://10.0.0.5:6443"
AWKWARD = "old: #1\nkind: Injected"


@pytest.fixture(scope="module")
def new(stack, server):
    return stack.apply({"name": ISSUER}, server.key.jwks)["url"]


@pytest.fixture(scope="module")
def server(cloud):
    with KubeadmCluster(cloud, domain="home.lan") as server:
        yield server


@pytest.fixture
def home(server):
    """A cluster as kubeadm made it."""
    shutil.rmtree(server.root / "etc/kubernetes/patches", ignore_errors=True)
    server.configure({})
    if server.issuers != [OLD]:
        server.run("kubeadm upgrade node phase control-plane --certificate-renewal=false")
    return server


@pytest.fixture
def snippet(stack, new):
    """The text, or with `refused` the message. With `cluster`, it is fitted to that."""

    def run(*arguments, cluster=None, refused=0):
        context = ["--context", cluster.context] if cluster else []
        env = cluster.env if cluster else {}
        done = stack.cli("snippet", ISSUER, *arguments, *context, env=env, code=refused)
        assert (done.stdout if refused else done.stderr) == ""
        return done.stderr if refused else done.stdout

    return run


def saved_as(text):
    return re.search(r"Save this as (/\S+)", text)[1]


def roll_out(cluster, text):
    """Run the header's kubeadm command and those after it, and return what kubeadm said."""
    commands = re.findall(r"^#   \$ (.*)", text[text.index("#   $ kubeadm ") :], re.MULTILINE)
    said = cluster.run(commands[0])
    for command in commands[1:]:
        cluster.kubectl(*command.removeprefix("kubectl ").split())
    return said


def apply_patch(cluster, text):
    cluster.save(saved_as(text), text)
    return roll_out(cluster, text)


def fresh_token(cluster, issuer):
    token = cluster.token("apps/web")
    assert json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["iss"] == issuer
    return token


def test_the_patch_goes_through_both_phases_and_back(snippet, home, new):
    stock = fresh_token(home, OLD)

    accept = snippet("kubeadm-patch")
    apply_patch(home, accept)
    assert home.issuers == [OLD, new]
    accepting = fresh_token(home, OLD)
    assert home.accepts(stock)

    sign = snippet("kubeadm-patch", "--phase", "sign", cluster=home)
    apply_patch(home, sign)
    assert home.issuers == [new, OLD]
    signed = fresh_token(home, new)
    assert all(map(home.accepts, (stock, accepting, signed)))
    assert "kube-apiserver are equal, skipping" in apply_patch(home, sign)
    assert "already signs" in snippet("kubeadm-patch", cluster=home, refused=1)

    assert snippet("kubeadm-patch", "--phase", "accept", cluster=home) == accept
    apply_patch(home, accept)
    assert home.issuers == [OLD, new]
    assert all(map(home.accepts, (stock, accepting, signed, fresh_token(home, OLD))))

    # This is also what an upgrade does that is not given the patches.
    (home.root / saved_as(accept).removeprefix("/")).unlink()
    roll_out(home, accept)
    assert home.issuers == [OLD]
    assert [home.accepts(token) for token in (stock, accepting, signed)] == [True, True, False]


def test_the_clusters_own_issuer_is_read_and_not_guessed(cloud, snippet, server, new):
    with Cluster(cloud, OLD, server.key) as other:
        assert talos(yaml.safe_load(snippet("talos", cluster=other))) == [OLD, new]
        guess = "https://kubernetes.default.svc.cluster.local"
        refusal = snippet("talos", "--current-issuer", guess, cluster=other, refused=1)
        assert f"signs as {OLD}, not as {guess}" in refusal
        assert "kubeadm does not manage it" in snippet("kubeadm-patch", cluster=other, refused=1)


def test_the_wrong_cluster_or_form_is_refused(stack, snippet, home, issuer):
    assert "kubeadm manages it" in snippet("k3s", cluster=home, refused=1)
    stack.apply({"name": issuer}, Key.ec().jwks)
    arguments = ("snippet", issuer, "kubeadm-patch", "--context", home.context)
    assert "none of this cluster's keys" in stack.cli(*arguments, env=home.env, code=1).stderr


def test_an_issuer_that_kubeadm_would_drop_is_named(snippet, home):
    home.configure({"networking": {"dnsDomain": "cluster.local"}})
    assert f"does not give the issuer {OLD}" in snippet("kubeadm-patch", cluster=home, refused=1)


def test_no_server_signs_before_all_accept(snippet, home, new):
    sign = ("kubeadm-patch", "--phase", "sign")
    # A server that is alone has nobody to wait for.
    assert snippet(*sign, cluster=home)

    with home.peer("two", [OLD, new]):
        refusal = snippet(*sign, cluster=home, refused=1)
        assert "kube-apiserver-one" in refusal
        assert "kube-apiserver-two" not in refusal
        apply_patch(home, snippet("kubeadm-patch", cluster=home))
        assert snippet(*sign, cluster=home)
        with home.peer("three", [OLD]):
            assert "kube-apiserver-three" in snippet(*sign, cluster=home, refused=1)


def test_the_kubeadm_form_works_only_as_a_part(snippet, home, new):
    before = fresh_token(home, OLD)
    text = snippet("kubeadm", "--phase", "sign", cluster=home)

    # Taken for a whole configuration, it would put everything else back to the defaults.
    home.save("/alone.yaml", text)
    alone = home.run("kubeadm init phase control-plane apiserver --config /alone.yaml", code=1)
    assert "kind and apiVersion is mandatory" in alone

    home.configure(yaml.safe_load(text))
    assert "twice" in snippet("kubeadm-patch", cluster=home, refused=1)
    roll_out(home, text)
    assert home.issuers == [new, OLD]
    assert home.accepts(before)
    assert home.accepts(fresh_token(home, new))


@pytest.mark.parametrize(
    ("old", "fitting", "unfit"), [(OLD, "sign", "accept"), (EARLY, "accept", "sign")]
)
def test_the_kubeadm_form_is_refused_where_sorting_would_be_wrong(snippet, old, fitting, unfit):
    form = ("kubeadm", "--current-issuer", old, "--phase")
    listed = yaml.safe_load(snippet(*form, fitting))["apiServer"]["extraArgs"]
    assert listed == sorted(listed, key=lambda argument: argument["value"])
    assert "kubeadm-patch" in snippet(*form, unfit, refused=2)


@pytest.mark.parametrize(("kind", "unit"), [("k3s", "k3s"), ("rke2", "rke2-server")])
def test_k3s_and_rke2_add_to_what_they_have(snippet, new, kind, unit):
    for phase, place in (([], "+"), (["--phase", "sign"], "-")):
        text = snippet(kind, *phase)
        assert yaml.safe_load(text) == {"kube-apiserver-arg+": [f"{FLAG}{place}={new}"]}
        assert saved_as(text) == f"/etc/rancher/{kind}/config.yaml.d/90-keywell-{ISSUER}.yaml"
        assert f"$ systemctl restart {unit}\n" in text


def k0s(config):
    api = config["spec"]["api"]
    return [api["extraArgs"][FLAG], *(flag.removeprefix(f"--{FLAG}=") for flag in api["rawArgs"])]


def talos(config):
    return config["cluster"]["apiServer"]["extraArgs"][FLAG]


def talos_document(config):
    assert (config["apiVersion"], config["kind"]) == ("v1alpha1", "KubeAPIServerConfig")
    return config["extraArgs"][FLAG]


@pytest.mark.parametrize(
    ("kind", "issuers", "version"),
    [("k0s", k0s, "1.34.1"), ("talos", talos, "1.13"), ("talos-1.14", talos_document, "1.14")],
)
def test_k0s_and_talos_keep_every_old_issuer(snippet, new, kind, issuers, version):
    form = (kind, "--current-issuer", AWKWARD, "--current-issuer", OLD)
    accept, sign = snippet(*form), snippet(*form, "--phase", "sign")
    assert issuers(yaml.safe_load(accept)) == [AWKWARD, OLD, new]
    assert issuers(yaml.safe_load(sign)) == [new, AWKWARD, OLD]
    assert version in accept
    assert "\nkind: Injected" not in accept + sign


@pytest.mark.parametrize("kind", ["kubeadm", "k0s", "talos", "talos-1.14"])
def test_a_form_that_lists_the_old_issuer_must_be_told_it(snippet, new, kind):
    assert "--context" in snippet(kind, refused=2)
    assert "no such issuer" in snippet(kind, "--current-issuer=10.0.0.5:6443", refused=2)
    for twice in ([new], [OLD, OLD]):
        named = [f"--current-issuer={issuer}" for issuer in twice]
        assert "twice" in snippet(kind, *named, refused=2)
