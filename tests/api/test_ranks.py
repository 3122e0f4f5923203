"""Where ranks go, what they may use, and what their errors mean, with no Ray running."""

import os
import pickle
import socket
import subprocess
import sys

import pytest
import torch
from ray._private.utils import _get_docker_cpus

from cluster.config import INSTALL_ROOT, ReplicaRange
from cluster.serve.gpu_room import GpuRoom
from cluster.serve.rank import interface_with
from cluster.serve.rank_errors import group_failure, likeliest_cause, summarize
from cluster.transport.cores import usable_cores

# The shape of torch's report: the fault, and then lines of advice.
FAULT = torch.AcceleratorError(
    "CUDA error: an illegal memory access was encountered\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)
BROKEN_LINK = RuntimeError("Connection closed by peer")


def test_a_cuda_fault_is_a_crash_even_if_nccl_has_aborted_the_other_ranks():
    sent = pickle.dumps(summarize(FAULT))
    assert b"torch" not in sent
    failure = group_failure([summarize(BROKEN_LINK), pickle.loads(sent)], died=2)
    assert failure.crashed
    assert failure.cause.endswith("CUDA error: an illegal memory access was encountered")


def test_a_killed_rank_is_no_crash_though_its_peers_raise():
    assert not group_failure([summarize(BROKEN_LINK)], died=1).crashed
    assert not group_failure([], died=1).crashed
    assert group_failure([summarize(BROKEN_LINK)], died=0).crashed


def test_a_followers_refusal_is_reported_and_not_the_leaders_broken_link():
    refusal = ValueError("the driver is too old; install a newer one")
    assert likeliest_cause([summarize(BROKEN_LINK), refusal]) is refusal


@pytest.mark.parametrize(
    ("room", "ranks", "replicas", "whole", "spare"),
    [
        (GpuRoom(), 1, (1, 1), False, False),
        (GpuRoom((2,), (2,)), 2, (1, 1), True, False),
        (GpuRoom((2, 2), (2,)), 2, (1, 1), True, True),
        # The free GPUs go to the added replica, so none is spare.
        (GpuRoom((2, 2), (2,)), 2, (2, 2), True, False),
        # The autoscaler's target is the present count, and not its maximum.
        (GpuRoom((8,), (2, 2)), 2, (1, 4), True, True),
        # Two GPUs are free, but on different nodes.
        (GpuRoom((3, 3), (2, 2)), 2, (2, 2), True, False),
        # The old replica leaves too few for a narrower new one.
        (GpuRoom((4,), (4,)), 1, (1, 1), True, False),
        # A third replica fits only across nodes; a group is wider than any node.
        (GpuRoom((3, 3)), 2, (3, 3), False, False),
        (GpuRoom((4, 4, 4, 4), (8,)), 8, (1, 1), False, True),
    ],
)
def test_no_replica_is_asked_for_that_could_never_be_placed(room, ranks, replicas, whole, spare):
    shape = ranks, ReplicaRange(*replicas)
    assert (room.keeps_groups_whole(*shape), room.has_spare(*shape)) == (whole, spare)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("quota", [None, 50_000, 350_000, 9_000_000])
def test_cores_are_the_affinity_or_the_quota_as_ray_reads_it(tmp_path, monkeypatch, version, quota):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    v1, v2 = [tmp_path / f"cpu/cpu.cfs_{n}_us" for n in ("quota", "period")], tmp_path / "cpu.max"
    if version == 1:
        v1[0].parent.mkdir()
        v1[0].write_text(f"{quota or -1}\n")
        v1[1].write_text("100000\n")
    else:
        v2.write_text(f"{quota or 'max'} 100000\n")
    allowed = _get_docker_cpus(*v1, tmp_path / "no cpuset", v2) or 8
    assert usable_cores(tmp_path) == max(1, min(8, int(allowed)))


def test_gloo_gets_the_interface_of_the_nodes_address():
    assert interface_with("127.0.0.1") == socket.if_indextoname(1)
    assert interface_with("no address") is None


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("cluster.serve.controller, cluster.serve.replica", "torch"),
        ("cluster.serve.ingress, worker.engine", "transformers.modeling_utils"),
    ],
)
def test_a_process_imports_nothing_slow_that_it_does_not_use(modules, heavy):
    code = f"import sys, {modules}; sys.exit({heavy!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=INSTALL_ROOT, check=True)
