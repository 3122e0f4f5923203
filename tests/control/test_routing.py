"""One ingress's choices."""

from types import SimpleNamespace

import pytest

from cluster.control.dispatch import Dispatcher, DispatchLimits
from cluster.control.messages import (
    OverloadedError,
    ReplicaFailure,
    ReplicaInfo,
    ReplicaLoad,
    ReplicaStatus,
    RoutingTable,
    UnavailableError,
)
from cluster.control.routing import ByPlacement
from cluster.control.scaling import by_pressure, pressure
from worker.distributed.link import Address
from worker.messages import (
    Adapter,
    Capacity,
    EngineCoreOutput,
    Request,
    SamplingParams,
    SchedulerStats,
)

A = Adapter("a", "", 10)


def stats(running=0, waiting=0, kv_pages=0, resident=""):
    return SchedulerStats(running, waiting, 100, kv_pages, 0, 0, 0, 0, frozenset(resident))


class Ingress:
    def __init__(self, *names, routes=None, least=1):
        self.dispatcher = Dispatcher(self, ByPlacement(256), DispatchLimits(4, 5, least))
        self.sent, self.news, self.routes = {}, {}, routes or {}
        self.join(*names)

    def join(self, *names):
        replicas = [
            ReplicaInfo(n, "", Address("", 0, b""), 0, (), Capacity(100, 1, 9999)) for n in names
        ]
        self.dispatcher.apply_routing_table(
            RoutingTable(self.dispatcher.epoch + 1, replicas, self.routes)
        )
        for name in names:
            self.status(name)

    def status(self, name, others=0, **fields):
        self.dispatcher.receive(
            name, ReplicaStatus("ready", stats(**fields), ReplicaLoad(others, 0))
        )

    def connect(self, info): ...

    def disconnect(self, replica): ...

    def send(self, replica, message):
        self.sent[message.id.partition("/")[0]] = replica, message

    def deliver(self, name, news):
        self.news[name] = news

    def ask(self, adapter=A, prompt=(1,), **fields):
        name = str(len(self.sent.keys() | self.dispatcher.inflight_requests.keys()))
        self.dispatcher.submit(Request(name, list(prompt), adapter, SamplingParams(), **fields))
        return name

    def where(self, name):
        inflight = self.dispatcher.inflight_requests[name]
        return inflight.replica and inflight.replica.info.id

    def answer(self, name, finish=None):
        replica, request = self.sent[name]
        self.dispatcher.receive(replica, [EngineCoreOutput(request.id, 7, finish)])
        return replica


def test_a_holder_is_preferred_until_it_is_busy_and_a_warm_spill_before_a_cold_one():
    ingress = Ingress(*"xyz", routes={"a": ("y",)})
    for name in "yz":
        ingress.status(name, resident="a")
    order = "".join(ingress.where(ingress.ask()) for _ in range(60))
    assert order.startswith("yyy")
    assert order.index("y") < order.index("z") < order.index("x")


def test_other_ingresses_load_counts():
    ingress = Ingress(*"xy", routes={"a": ("x", "y")})
    ingress.status("x", others=3, resident="a")
    ingress.status("y", resident="a")
    assert [ingress.where(ingress.ask()) for _ in range(3)] == ["y"] * 3


def test_a_conversation_stays_where_it_is_cached_and_a_busy_prompt_spreads():
    ingress = Ingress(*"xy")
    turns = [ingress.answer(ingress.ask(None, range(300 * turn)), "stop") for turn in range(1, 9)]
    assert len(set(turns)) == 1
    common = [ingress.where(ingress.ask(None, [5] * 500)) for _ in range(20)]
    assert 8 <= common.count("x") <= 12


def test_a_full_replica_passes_a_request_on_to_one_with_room():
    ingress = Ingress(*"xyz", routes={"a": ("x",)})
    ingress.status("y", waiting=4)
    name = ingress.ask()
    assert [ingress.answer(name, "full") for _ in range(2)] == ["x", "z"]
    assert isinstance(ingress.news[name], OverloadedError)


def test_with_no_replica_the_wait_and_the_queue_are_bounded():
    ingress = Ingress("x")
    ingress.dispatcher.receive("x", ReplicaFailure("gone"))
    names = [ingress.ask() for _ in range(5)]
    assert list(ingress.news) == names[4:]
    for _ in range(11):
        ingress.dispatcher.tick()
    assert [type(ingress.news[name]) for name in names] == [UnavailableError] * 4 + [
        OverloadedError
    ]


def test_an_adapter_that_one_replica_cannot_load_is_tried_on_another():
    ingress = Ingress(*"xy")
    name = ingress.ask()
    for replica in "xy":
        assert name not in ingress.news
        failed = EngineCoreOutput(
            ingress.sent[name][1].id, finish="error", error="no", unloadable=True
        )
        ingress.dispatcher.receive(replica, [failed])
    assert ingress.news[name].output.error == "no"


@pytest.mark.parametrize("least", [1, 2])
def test_a_poisonous_request_spares_the_last_replica_and_its_bystanders(least):
    ingress = Ingress(*"xy", least=least)
    ingress.status("x", resident="a")
    bystander, poison = ingress.ask(), ingress.ask()
    ingress.answer(bystander)
    ingress.dispatcher.receive("x", ReplicaFailure("an exception", crashed=True))
    assert ingress.where(poison) is ingress.where(bystander) is None
    assert ingress.where(ingress.ask()) == "y"

    ingress.join("x2")
    assert ingress.sent[bystander][1].output == (7,)
    assert ingress.where(poison) is None  # one replica is left without a suspect
    ingress.answer(bystander)
    ingress.dispatcher.receive(ingress.where(poison), ReplicaFailure("an exception", crashed=True))
    assert "given up" in str(ingress.news[poison])
    assert bystander in ingress.dispatcher.inflight_requests


@pytest.mark.parametrize(
    ("replicas", "wanted"),
    [
        ([stats(8)], 1), ([stats(8, 8)], 2), ([stats(2, 4, kv_pages=100)], 3), ([stats(1, 999)], 4),
        ([stats(4), stats(4)], 2), ([stats(1, kv_pages=50)] * 2, 2), ([stats(2), stats(1)], 1),
    ],
)  # fmt: skip
def test_scaling_follows_the_queue(replicas, wanted):
    metrics = {"pressure": {index: pressure(own, 8) for index, own in enumerate(replicas)}}
    context = SimpleNamespace(target_num_replicas=len(replicas), aggregated_metrics=metrics)
    assert by_pressure(context) == (wanted, {})


def test_a_replica_of_another_model_or_setting_gets_no_request():
    ingress = Ingress()
    other = ReplicaInfo(
        "old", "", Address("", 0, b""), 0, (), Capacity(100, 1, 9999), signature="old"
    )
    ingress.dispatcher.apply_routing_table(RoutingTable(9, [other]))
    ingress.dispatcher.submit(Request("1", [1], None, SamplingParams(1)))
    assert (ingress.dispatcher.replicas, ingress.sent) == ({}, {})
    ingress.join("new")
    assert len(ingress.sent) == 1


def test_a_leaving_replica_takes_requests_only_while_none_is_ready():
    ingress = Ingress("x")
    ingress.dispatcher.receive("x", ReplicaStatus("leaving", stats(), ReplicaLoad()))
    assert ingress.where(ingress.ask()) == "x"
    ingress.join("y")
    assert {ingress.where(ingress.ask()) for _ in range(3)} == {"y"}
