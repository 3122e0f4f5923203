"""How an operator learns of a failed self-test, and the flags that avoid graphs or kernels."""

from dataclasses import replace

import pytest

from cluster.control.messages import ReplicaInfo
from tests.api.rayless import service_config, with_ranks


def test_the_cluster_and_the_metrics_name_what_failed(zoo, monkeypatch):
    def with_failures(*arguments, capacity, **fields):
        failed = replace(capacity, fallbacks=("attend", "cuda_graphs"))
        return ReplicaInfo(*arguments, capacity=failed, **fields)

    monkeypatch.setattr("cluster.transport.local_client.ReplicaInfo", with_failures)
    with with_ranks(zoo.model("llama")) as client:
        (replica,) = client.get("/v1/cluster").json()["replicas"]
        metrics = client.get("/metrics").text
    assert replica["fallbacks"] == ["attend", "cuda_graphs"]
    labels = 'failed="attend,cuda_graphs",model_name="base",replica="local"'
    assert f"polyrank_fallbacks{{{labels}}} 2" in metrics


@pytest.mark.parametrize("flag", ["enforce_eager", "disable_cuda_graph"])
def test_the_flags_reach_the_engine(zoo, flag):
    assert not service_config(zoo.model("llama")).engine.enforce_eager
    engine = service_config(zoo.model("llama"), kernels="reference", **{flag: True}).engine
    assert (engine.enforce_eager, engine.kernels) == (True, "reference")
