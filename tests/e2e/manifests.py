"""The overlays in `k8s/`, as kustomize renders them."""

import shutil
import subprocess

import pytest
import yaml

from tests.e2e.live import ROOT

OVERLAYS = sorted((ROOT / "k8s" / "overlays").iterdir())
DRAIN_VARIABLE = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"

needs_kubectl = pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")


def render(folder):
    """Each object by its kind."""
    command = ["kubectl", "kustomize", ROOT / "k8s" / "overlays" / folder]
    text = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def serve_config(folder):
    return yaml.safe_load(render(folder)["RayService"]["spec"]["serveConfigV2"])


def environment_of(pod_spec):
    return {own["name"]: own["value"] for own in pod_spec["containers"][0]["env"]}
