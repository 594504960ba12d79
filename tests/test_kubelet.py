"""The API server as a static pod of a real kubelet. Run under `tests/isolated.sh`."""

import pytest
import yaml

from harness.kubelet import KubeletNode

pytestmark = pytest.mark.kubelet


def test_changing_an_annotation_restarts_the_server(cloud):
    with KubeletNode(cloud, "https://issuer.example/home") as node:
        old, token = node.container_id(), node.token("apps/web")
        assert old

        pod = yaml.safe_load(node.manifest.read_text())
        pod["metadata"]["annotations"]["example.com/restart"] = "1"
        # The kubelet reads every file of this folder whose name starts with no dot.
        draft = node.manifest.with_name(".draft")
        draft.write_text(yaml.safe_dump(pod))
        draft.replace(node.manifest)

        assert node.wait_for_server(replacing=old) != old
        assert node.accepts(token)
        discovery = node.request("GET", "/.well-known/openid-configuration").json()
        assert discovery["issuer"] == node.issuer
