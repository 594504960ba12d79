"""A container runtime for a kubelet, with images made from this machine's programs."""

import hashlib
import json
import platform
import re
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.tools import Process, environment, find, run

SOCKET = Path("/run/containerd/containerd.sock")

CONFIG = """
version = 2
# It would make a folder in /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
# Test pods need no shelter from the OOM killer, and asking for it takes CAP_SYS_RESOURCE.
restrict_oom_score_adj = true
# Its profile would be loaded for the whole machine.
disable_apparmor = true
cni.conf_dir = "{networks}"
"""


class Containerd:
    """containerd at its usual paths, so only for use under `tests/isolated.sh`.

    Every name in `images` stands for one image, which holds `programs` and by default sleeps.
    """

    def __init__(self, directory: Path, images: Sequence[str], programs: Sequence[str]) -> None:
        self._directory, self._images, self._programs = directory, images, programs

    def __enter__(self) -> Self:
        # A node is Ready only with a pod network, which static pods never call.
        networks = self._directory / "cni"
        networks.mkdir()
        network = {"cniVersion": "1.0.0", "name": "unused", "type": "loopback"}
        (networks / "unused.conf").write_text(json.dumps(network))

        config = self._directory / "containerd.toml"
        pause = next(image for image in self._images if "/pause:" in image)
        config.write_text(CONFIG.format(pause=pause, networks=networks))
        self._process = Process(
            [find("containerd"), f"--config={config}"],
            environment(self._directory),
            self._directory / "containerd.log",
        )
        self._process.wait_until(SOCKET.exists)
        try:
            self._import_images()
        except BaseException:
            self._process.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # Containers and their shims outlive containerd.
            if tasks := self._ctr("tasks", "list", "--quiet").split():
                self._ctr("tasks", "delete", "--force", *tasks, code=None)
        finally:
            self._process.stop()

    def running(self, name: str) -> list[str]:
        """The IDs of the running containers that have this name in their pods."""
        label = f'labels."io.kubernetes.container.name"=={name}'
        named = self._ctr("containers", "list", "--quiet", label).split()
        tasks = [line.split() for line in self._ctr("tasks", "list").splitlines()]
        return [task[0] for task in tasks if task[0] in named and task[-1] == "RUNNING"]

    def _ctr(self, *arguments: str | Path, code: int | None = 0) -> str:
        command = [find("ctr"), f"--address={SOCKET}", "--namespace=k8s.io", *arguments]
        return run(command, environment(self._directory), "", code, timeout=120).stdout

    def _import_images(self) -> None:
        layer, archive = self._directory / "layer.tar", self._directory / "image.tar"
        with tarfile.open(layer, "w", dereference=True) as tar:
            files = {f"/usr/bin/{name}": find(name) for name in ("sleep", *self._programs)}
            libraries = {path: path for file in files.values() for path in _libraries(file)}
            for name, file in (files | libraries).items():
                tar.add(file, name)
        with layer.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        config = {
            "os": "linux",
            "architecture": platform.machine(),
            "config": {"Env": ["PATH=/usr/bin"], "Entrypoint": ["sleep", "infinity"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": self._images, "Layers": [layer.name]}]
        with tarfile.open(archive, "w") as tar:
            tar.add(layer, layer.name)
            for name, document in (("config.json", config), ("manifest.json", manifest)):
                (self._directory / name).write_text(json.dumps(document))
                tar.add(self._directory / name, name)
        self._ctr("images", "import", archive)
        layer.unlink()
        archive.unlink()


def _libraries(program: str) -> list[str]:
    # ldd fails for a static program, which needs none.
    listed = subprocess.run([find("ldd"), program], capture_output=True, text=True).stdout
    return re.findall(r"(/\S+) \(0x", listed)
