"""The journal, the store and the sweeper on a fake disk, with writers that race and crash."""

import random
from itertools import count

import pytest

from cluster.state.journal import Journal
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot, StartupSet
from cluster.state.storage import Folder
from cluster.state.store import Store
from cluster.state.sweeper import Sweeper

GRACE = 100


class CrashError(Exception):
    pass


class Disk:
    """Before each operation others may run, for any length of time. After it we may crash."""

    location = "fake"

    def __init__(self, interrupt=lambda: None):
        self.files, self._interrupt = {}, interrupt

    def read(self, path):
        self._interrupt()
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def create(self, path, data):
        self._interrupt()
        if path in self.files:
            raise FileExistsError(path)
        self.files[path] = data
        self._interrupt()

    def children(self, folder):
        self._interrupt()
        return {path.split("/")[1] for path in self.files if path.startswith(f"{folder}/")}

    def remove(self, paths):
        for path in paths:
            self._interrupt()
            self.files.pop(path, None)


def record(number):
    return AdapterRecord(f"{number:064x}", f"{number:064x}-00000000", "", 0)


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_no_acknowledged_change_is_lost_or_made_twice(seeds):
    reused_numbers = 0
    for seed in seeds:
        print("seed", seed)
        reused_numbers += race(random.Random(seed))
    assert reused_numbers > 10


def race(draw):
    """Each writer adds a name of its own, and counts it in a name that all share."""
    rates = draw.choice([0.02, 0.1, 0.3]), draw.choice([0, 0.02])
    idle, acknowledged, serials, created = [RegistrySnapshot()] * 4, set(), count(), []

    def interrupt():
        if draw.random() < rates[0] and len(acknowledged) < 60:
            for _ in range(draw.choice([1, 1, 8]) * bool(idle)):
                act()
        if draw.random() < rates[1]:
            raise CrashError

    def act():
        known, before, name = idle.pop(), set(acknowledged), str(next(serials))

        def decide(snapshot):
            assert snapshot.names.keys() >= before
            created.append(snapshot.number + 1)
            return Change(names={name: record(0), "count": record(len(snapshot.names) or 1)})

        try:
            if draw.random() < 0.3:
                known = journal.read(known)
                assert known.names.keys() >= before
            else:
                known = journal.commit(known, decide)
                acknowledged.add(name)
        except CrashError:
            known = RegistrySnapshot()
        idle.insert(draw.randint(0, len(idle)), known)

    disk = Disk(interrupt)
    journal = Journal(disk, changes_per_snapshot=draw.choice([1, 3, 10]))
    for _ in range(30):
        act()
    rates = 0, 0
    final = journal.read()
    assert final.names.keys() >= acknowledged
    assert final.number == len(final.names) - 1
    assert final.names["count"] == record(final.number)
    return len(created) > len(set(created))


def test_the_journal_stays_short(tmp_path):
    journal, snapshot = Journal(Folder(str(tmp_path)), changes_per_snapshot=10), RegistrySnapshot()
    for number in range(35):
        snapshot = journal.commit(snapshot, lambda _, n=number: Change(names={str(n): record(n)}))
    assert len(list(tmp_path.glob("catalogue/*"))) == 7
    assert journal.read() == snapshot


@pytest.mark.parametrize("damage", ["missing", "cut off"])
def test_a_damaged_change_is_reported_and_costs_no_other(tmp_path, caplog, damage):
    journal, snapshot = Journal(Folder(str(tmp_path))), RegistrySnapshot()
    for name in "abc":
        snapshot = journal.commit(snapshot, lambda _, name=name: Change(names={name: record(0)}))
    middle = sorted(tmp_path.glob("catalogue/*"))[1]
    middle.unlink() if damage == "missing" else middle.write_text('{"names": ')
    assert list(journal.read().names) == ["a", "c"]
    assert f"{middle} is damaged" in caplog.text


def test_a_lone_snapshot_that_is_cut_off_keeps_the_names_before_the_cut(tmp_path):
    """Release 0.1 wrote no spare copy."""
    journal, names = Journal(Folder(str(tmp_path)), 1), {str(n): record(n) for n in range(20)}
    journal.commit(RegistrySnapshot(), lambda _: Change(names=names))
    next(tmp_path.glob("catalogue/*spare*")).unlink()
    whole = (snapshot := next(tmp_path.glob("catalogue/*"))).read_bytes()
    for cut in random.Random(0).sample(range(len(whole)), 200):
        snapshot.write_bytes(whole[:cut])
        found = journal.read().names
        assert found.items() <= names.items()
        assert len(found) >= whole[:cut].count(b'"notices":[]}')


def test_no_changed_byte_of_a_snapshot_goes_unnoticed(tmp_path):
    journal = Journal(Folder(str(tmp_path)), 1)
    snapshot = journal.commit(RegistrySnapshot(), lambda _: Change(names={"a": record(1)}))
    whole = (path := next(tmp_path.glob("catalogue/*snapshot*"))).read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert journal.read() == snapshot


def test_a_writer_restores_the_last_change_if_its_file_was_deleted(tmp_path):
    journal, snapshot = Journal(Folder(str(tmp_path))), RegistrySnapshot()
    for name in "abc":
        if name == "c":
            max(tmp_path.glob("catalogue/*")).unlink()
        snapshot = journal.commit(snapshot, lambda _, name=name: Change(names={name: record(0)}))
    assert list(journal.read().names) == ["a", "b", "c"]


class Shared:
    """Two clusters on one state dir."""

    def __init__(self):
        self.disk, self.now = Disk(), 0
        self.journal, self.store = Journal(self.disk), Store(self.disk)

    def commit(self, **fields):
        change = Change(**fields)
        return self.journal.commit(RegistrySnapshot(), lambda _: change)

    def put(self, number):
        self.disk.files[f"files/{record(number).folder}"] = b""
        return record(number)

    def launch(self, key, **names):
        self.commit(
            launches={key: StartupSet({n: self.put(i) for n, i in names.items()}, self.now + GRACE)}
        )
        return Sweeper(self.journal, self.store, key, GRACE)

    def run(self, seconds, *sweepers, in_use=(), served=frozenset()):
        for self.now in range(self.now + 10, self.now + seconds + 1, 10):  # noqa: B020
            for sweeper in sweepers:
                sweeper.sweep(self.now, {record(number).digest for number in in_use}, served)

    def served(self, key):
        return {name: int(r.digest, 16) for name, r in self.journal.read().visible(key).items()}

    def stored(self):
        return {int(folder[:64], 16) for folder in self.store.folders()}


def test_an_upgrade_undoes_nothing_of_the_old_cluster_until_it_is_gone():
    shared = Shared()
    old = shared.launch("old", a=1, b=2)
    shared.commit(names={"c": shared.put(3), "d": shared.put(4)})
    new = shared.launch("new", a=5, c=6)
    shared.commit(names={"e": shared.put(7)})
    shared.run(5 * GRACE, old, new)
    assert shared.served("old") == {"a": 1, "b": 2, "c": 3, "d": 4, "e": 7}
    assert shared.served("new") == {"a": 5, "c": 6, "d": 4, "e": 7}
    assert shared.stored() == {1, 2, 3, 4, 5, 6, 7}

    shared.run(3 * GRACE, new)
    assert shared.stored() == {3, 4, 5, 6, 7}
    shared.launch("next")
    assert shared.served("next") == {"c": 3, "d": 4, "e": 7}


def test_files_outlive_their_name_and_their_last_request_by_the_grace_period():
    shared = Shared()
    sweeper = shared.launch("only", a=1, b=2)
    shared.disk.files["files/notes.txt"] = b"someone's own"
    shared.put(3)  # of a writer that crashed before it could name it
    ousted = {"a": record(1).digest, "b": record(2).digest}
    shared.commit(names={"a": None, "b": shared.put(4)}, ousted=ousted)
    shared.run(GRACE, sweeper, in_use=[1])
    assert shared.stored() == {1, 2, 3, 4}
    shared.run(3 * GRACE, sweeper, in_use=[1])
    shared.run(GRACE, sweeper)
    assert shared.stored() == {1, 4}
    shared.run(GRACE, sweeper)
    assert shared.stored() == {4}
    assert shared.journal.read().unnamed == {}
    assert "files/notes.txt" in shared.disk.files


def test_a_suspended_machine_loses_no_servers_adapters():
    shared = Shared()
    sweepers = shared.launch("one", a=1), shared.launch("two", a=2)
    shared.now += 50 * GRACE
    shared.run(3 * GRACE, *sweepers)
    assert (shared.served("one"), shared.served("two")) == ({"a": 1}, {"a": 2})


def test_a_short_grace_does_not_end_another_clusters_launch():
    shared = Shared()
    patient = shared.launch("patient", a=1)
    shared.launch("hasty")
    shared.run(3 * GRACE, patient, Sweeper(shared.journal, shared.store, "hasty", GRACE / 4))
    assert shared.served("patient") == {"a": 1}


def test_after_a_failed_update_the_old_ingresses_keep_their_start_up_adapters():
    shared = Shared()
    shared.launch("old", a=1)
    new = shared.launch("new", a=2)
    shared.run(5 * GRACE, new, served={"old"})
    assert (shared.served("old"), shared.stored()) == ({"a": 1}, {1, 2})
    shared.run(5 * GRACE, new)
    assert (shared.served("old"), shared.stored()) == ({}, {2})
