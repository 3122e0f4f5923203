"""The manifests, judged by a real kube-apiserver with KubeRay's CRDs. No pod is ever run."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import pytest
from ray.serve.schema import ServeDeploySchema

import polyrank
from cluster.serve.application import DRAIN_S
from deploy.config.settings import Settings
from tests.e2e.live import ROOT, eventually, free_port
from tests.e2e.manifests import (
    DRAIN_VARIABLE,
    OVERLAYS,
    environment_of,
    needs_kubectl,
    render,
    serve_config,
)

pytestmark = [needs_kubectl, pytest.mark.slow]

CRDS = os.environ.get("KUBERAY_CRDS")
needs_crds = pytest.mark.skipif(not CRDS, reason="needs KubeRay's CRDs in the folder KUBERAY_CRDS")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not shutil.which("kube-apiserver"):
        pytest.skip("needs kube-apiserver and etcd")
    folder, token, port = tmp_path_factory.mktemp("kube"), secrets.token_hex(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    commands = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} "
        f"--initial-cluster=default={peer} --log-level=error",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
        "--token-auth-file=tokens --service-account-issuer=test --service-account-key-file=key "
        "--service-account-signing-key-file=key --service-cluster-ip-range=10.0.0.0/24 "
        "--disable-admission-plugins=ServiceAccount",
    ]
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def run(arguments, *objects):
        command = ["kubectl", "--kubeconfig=kubeconfig", "--cache-dir=."]
        return subprocess.run(
            command + shlex.split(arguments), input="\n".join(map(json.dumps, objects)),
            cwd=folder, capture_output=True, text=True,
        )  # fmt: skip

    def start(command):
        running.callback(running.enter_context(subprocess.Popen(command.split(), cwd=folder)).kill)

    with ExitStack() as running:
        for command in commands:
            start(command)
        eventually(lambda: run("get --raw /readyz").returncode == 0)
        start(
            "kube-controller-manager --kubeconfig=kubeconfig --controllers=disruption "
            "--leader-elect=false --secure-port=0"
        )
        steps = [
            "create namespace polyrank",
            "label namespace polyrank pod-security.kubernetes.io/enforce=restricted",
        ]
        if CRDS:
            steps.append(f"apply --server-side -f {shlex.quote(str(Path(CRDS).absolute()))}")
            steps.append("wait --for condition=established --timeout 120s crd --all")
        for arguments in steps:
            assert (done := run(arguments)).returncode == 0, done.stderr
        yield run


def judge(kubectl, *objects):
    """What the server objects to. Without KubeRay's CRDs it can judge only the other objects."""
    objects = [own for own in objects if CRDS or not own["apiVersion"].startswith("ray.io/")]
    done = kubectl("create --dry-run=server --validate=strict -n polyrank -f -", *objects)
    assert bool(done.returncode) <= bool(done.stderr)
    return done.stderr


def cluster_of(objects):
    if "RayJob" in objects:
        return objects["RayJob"]["spec"]["rayClusterSpec"]
    return objects["RayService"]["spec"]["rayClusterConfig"]


def pods_of(objects):
    cluster = cluster_of(objects)
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    submitter = [objects["RayJob"]["spec"]["submitterPodTemplate"]] if "RayJob" in objects else []
    return [group["template"] for group in groups] + submitter


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)
def test_the_server_accepts_an_overlay_and_its_pods_as_restricted(kubectl, overlay):
    objects = render(overlay)
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod["spec"]}
        for pod in pods_of(objects)
    ]
    assert judge(kubectl, *objects.values(), *pods) == ""


@needs_crds
def test_the_server_rejects_a_misspelt_field(kubectl):
    service = render("cpu-trial")["RayService"]
    service["spec"]["rayClusterConfig"]["authOption"] = {}
    assert "authOption" in judge(kubectl, service)


def test_evictions_leave_one_serving_worker_whatever_a_batch_job_runs(kubectl):
    def succeed(arguments, *objects):
        done = kubectl(f"-n polyrank {arguments}", *objects)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return kubectl(
            f"create --raw /api/v1/namespaces/polyrank/pods/{name}/eviction -f -", eviction
        )

    objects = render("gpu-production")
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for name, owner in ("batch", render("gpu-batch")), ("one", objects), ("two", objects):
        pod = pods_of(owner)[1]
        labels = pod["metadata"]["labels"] | {"ray.io/node-type": "worker"}  # as KubeRay adds
        metadata = {"name": name, "labels": labels}
        succeed("create -f -", pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        succeed(f"patch pod {name} --subresource=status -p '{json.dumps({'status': status})}'")
    budget = objects["PodDisruptionBudget"]
    budget["metadata"]["name"] = "applied"  # other tests try to create the one named polyrank
    succeed("create -f -", budget)
    eventually(lambda: succeed("get pdb applied -o jsonpath={.status.currentHealthy}") == "2")
    assert evict("one").returncode == 0
    assert "disruption budget" in evict("two").stderr
    assert evict("batch").returncode == 0


def test_the_options_fit_the_production_overlay(kubectl, tmp_path):
    shutil.copytree(ROOT / "k8s", tmp_path / "k8s")
    file = tmp_path / "k8s/overlays/gpu-production/kustomization.yaml"
    file.write_text(file.read_text().replace("# - ", "- "))
    assert set(render(tmp_path / "k8s/overlays/gpu-batch")) == {"RayJob"}
    objects = render(file.parent)
    assert cluster_of(objects)["gcsFaultToleranceOptions"]["redisAddress"]
    (endpoint,) = objects.pop("PodMonitor")["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] in [
        p["name"] for p in pods_of(objects)[0]["spec"]["containers"][0]["ports"]
    ]
    del objects["PrometheusRule"]  # the server has no CRD for these two
    assert judge(kubectl, *objects.values()) == ""


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)
def test_the_pods_suit_the_settings(overlay, monkeypatch):
    """A server accepts any text as a Serve config, and any counts of pods."""
    objects, found = render(overlay), []
    if "RayJob" in objects:
        assert list(objects) == ["RayJob"]
        monkeypatch.setattr("deploy.batch.job.batch", lambda settings, *_: found.append(settings))
        assert polyrank.main(shlex.split(objects["RayJob"]["spec"]["entrypoint"])[1:]) == 0
    else:
        applications = ServeDeploySchema(**serve_config(overlay)).applications
        monkeypatch.setattr("pathlib.Path.read_text", lambda *_, **__: "key")  # the secret's files
        found += [Settings(**application.args) for application in applications]
        monkeypatch.undo()
    assert len({settings.state_dir for settings in found}) == len(found)
    (group,), on_gpu = cluster_of(objects)["workerGroupSpecs"], found[0].device == "cuda"
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert {own.tensor_parallel_size * on_gpu for own in found} == {limits.get("nvidia.com/gpu", 0)}
    assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
    # A GPU replica's successor needs a pod of its own.
    assert group["maxReplicas"] == sum(settings.replicas.most for settings in found) + on_gpu
    if "PodDisruptionBudget" in objects:
        budget, least = objects["PodDisruptionBudget"]["spec"], found[0].replicas.least
        assert 0 < budget.get("minAvailable", budget.get("maxUnavailable")) < least
    specs = [pod["spec"] for pod in pods_of(objects)]
    assert not any(spec["enableServiceLinks"] for spec in specs)
    head, worker = (environment_of(spec) for spec in specs[:2])
    drains = [int(own.pop(DRAIN_VARIABLE)) for own in (head, worker)]
    assert head == worker
    assert (head.get("RAY_SERVE_ENABLE_HA_PROXY") == "1") == on_gpu
    for spec, drain in zip(specs[:2], drains, strict=True):
        assert drain < spec["terminationGracePeriodSeconds"]
    # Serve stops a draining node's replica `DRAIN_S` early, so a cold start has only the rest.
    assert drains[0] <= 30 < 900 <= drains[1] - DRAIN_S
    assert cluster_of(objects)["rayVersion"] == version("ray")
    (image,) = {pod["spec"]["containers"][0]["image"] for pod in pods_of(objects)}
    assert image.endswith(f"polyrank:{version('polyrank')}")
    selected = render("../base")["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    assert all(selected.items() <= pod["metadata"]["labels"].items() for pod in pods_of(objects))
