"""The doctor's readers and checks, one at a time."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from frnn.hardware.binding import memory_limits
from frnn.hardware.gpus import Gpu
from frnn.hardware.world import World
from frnn.models.kernels import trials
from frnn.tools.doctor import Finding, collective, examine, mpi, node
from frnn.tools.doctor.placement import (
    Placement,
    Wiring,
    card_findings,
    host_findings,
    job_findings,
    parse_topology,
    read_cards,
)
from tests.hardware.stand_ins import install_smi, listing, topology


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """First on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def placed(*shares, visible=None):
    """Each rank's cores and cards, on a host of 224 cores."""
    visible = visible or len({card for _, cards in shares for card in cards})
    return [
        Placement(rank, "a", list(cores), 224, [gpu(card) for card in cards], visible)
        for rank, (cores, cards) in enumerate(shares)
    ]


def gpu(card):
    return Gpu(0, f"slice-of-{card}", f"0000:{card + 1:02x}:00.0", "H100", 1, 90)


def test_eight_gpus_on_an_nvswitch_have_no_finding(folder):
    install_smi(folder, listing(8), topology(8, lambda a, b: "NV18"))
    cards = read_cards()
    near = [*range(56, 112), *range(168, 224)]
    assert cards[7].wiring == Wiring(dict.fromkeys(range(7), "NV18"), near, "1")
    assert (cards[7].memory, cards[7].driver) == (81559 * 2**20, "580.65.06")
    assert list(card_findings(cards)) == []


def test_busy_gpus_and_pcie_links_are_reported(folder):
    matrix = topology(4, lambda a, b: "PIX" if a // 2 == b // 2 else "SYS")
    install_smi(folder, listing(4, used=30000), matrix)
    busy, slow = card_findings(read_cards())
    assert "GPU 0, 1, 2, 3" in busy.message
    assert slow.message.startswith("6 of 6 pairs")
    assert "4 of them across NUMA nodes" in slow.message


def test_topologies_from_an_old_driver_and_without_affinity_are_read():
    old = (
        "\tGPU0\tGPU1\tmlx4_0\tCPU Affinity\nGPU0\t X \tPHB\tPHB\t0-1,8\nmlx4_0\tPHB\tPHB\t X \t\n"
    )
    assert parse_topology(old) == {0: Wiring({1: "PHB"}, [0, 1, 8], None)}
    bare = "\t\x1b[4mGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\nGPU0\t X \t\t\t\tN/A\n"
    assert parse_topology(bare) == {0: Wiring()}


def test_what_nvidia_smi_cannot_tell_is_left_out(folder):
    lost = "Unable to determine the device handle for GPU1: Unknown Error\n"
    install_smi(folder, listing(1, used="[N/A]").replace("81559", "[N/A]") + lost, "Failed\n")
    [card] = read_cards()
    assert (card.memory, card.memory_used, card.wiring) == (None, None, Wiring())
    assert list(card_findings([card])) == []


@pytest.mark.parametrize(
    ("ranks", "mode", "expected"),
    [
        (placed((range(8), [0]), (range(56, 64), [1])), "Default", None),
        (placed((range(8), [0]), (range(8, 16), [0])), "Default", "warning 2 ranks share 1 GPU"),
        (placed((range(8), [0]), (range(8, 16), [0])), "Exclusive_Process", "fault ranks share"),
        (placed((range(8), [0]), (range(8, 16), [1])), "Default", "warning GPU 1 would be driven"),
        (placed((range(8), [0]), visible=2), "Default", "warning 1 GPU would stay idle"),
        (placed(([0], []), ([0], []), ([1, 2], [])), "Default", "warning 2 of 3 ranks have less"),
        (placed((range(8), []), (range(4, 12), [])), "Default", "note the cores of 2 ranks"),
        (placed(([0], []), ([1], [])), "Default", "note the ranks are bound to only 2 of 224"),
        (placed((range(8), [0]), (range(56, 64), [1, 2])), "Default", "warning some ranks have 2"),
    ],
)
def test_each_bad_binding_has_its_one_finding(folder, ranks, mode, expected):
    install_smi(folder, listing(2, mode), topology(2, lambda a, b: "NV4"))
    found = [*host_findings(ranks, read_cards()), *job_findings(ranks)]
    assert len(found) == bool(expected)
    assert all(f"{each.severity} {each.message}".startswith(expected) for each in found)


def test_nodes_that_differ_are_found_and_equal_findings_are_merged():
    common = Finding("note", "binding", "alike", "none")

    def rank(name, jax, device):
        host = SimpleNamespace(versions={"jax": jax, "flax": "1"})
        return SimpleNamespace(name=name, host=host, devices=[device]), [common]

    ranks = [rank("a", "1", "H100"), rank("a", "1", "H100"), rank("b", "2", "cpu")]
    assert examine._report(ranks[:2], None, []).findings == {common: ["a"]}
    report = examine._report(ranks, None, [])
    fault, warning, _ = report.findings
    assert not report.ok
    assert "rank 2 would use the CPU" in fault.message
    assert warning.message == "a and b have different versions of jax"
    assert report.findings[common] == ["a", "b"]


def test_memory_limits_are_inherited_in_both_versions_of_cgroups(tmp_path):
    for name, text in {
        "proc/self/cgroup": "4:memory:/job\n3:cpuset:/other\n0::/job/step\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "2000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory_limits(tmp_path)) == [1000, 2000]


def test_a_wrong_mpirun_that_hides_the_right_one_is_reported(tmp_path, monkeypatch):
    wrong = script(tmp_path / "a/mpirun", "echo 'mpirun (Open MPI) 4.1.6'")
    script(tmp_path / "a/mpiexec", "echo 'mpiexec (OpenRTE) 4.1.6'")
    right = script(tmp_path / "b/mpirun", "echo 'HYDRA build details:'")
    monkeypatch.setenv("PATH", f"{tmp_path / 'a'}{os.pathsep}{tmp_path / 'b'}")
    found = mpi.find_launchers()
    assert [(each.path, each.family) for each in found] == [(wrong, "Open MPI"), (right, "MPICH")]
    finding = mpi.failed_trial("MPICH 5.0.2", found, "")
    assert "does not match" in finding.message
    assert right in finding.remedy


def test_a_launcher_whose_ranks_do_not_connect_fails_its_trial(tmp_path):
    path = script(tmp_path / "mpirun", 'shift 4; "$@"; exit 0')
    with pytest.raises(mpi.TrialFailed, match="did not find each other"):
        mpi.try_launcher(mpi.Launcher(path, None))


def test_a_launcher_that_hangs_is_ended(tmp_path, monkeypatch):
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    path = script(tmp_path / "mpirun", "exec sleep 600")
    with pytest.raises(mpi.TrialFailed, match="did not finish"):
        mpi.try_launcher(mpi.Launcher(path, None), timeout=0.05)
    [launcher] = started
    assert launcher.wait(60) < 0  # ended by a signal


@pytest.mark.parametrize(("capability", "warnings"), [("9.0", 1), ("8.0", 1), ("7.0", 0)])
def test_a_kernel_that_does_not_build_matters_only_where_it_could_run(
    folder, monkeypatch, capability, warnings
):
    monkeypatch.setattr(trials, "find_compilers", lambda: [str(folder / "nvcc")])
    script(folder / "nvcc", "echo 'error: unsupported GNU version'; exit 1")
    device = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability)
    device.shared_memory_per_block_optin = 166_912
    kernel, found = node.try_kernel([device])
    assert not kernel.fused
    assert ["unsupported GNU version" in each.message for each in found] == [True] * warnings


@pytest.mark.parametrize(
    ("child", "failure"),
    [
        ("exit 0", None),
        ("echo 'a:1 NCCL WARN invalid device ordinal'; kill -ABRT $$", "invalid device ordinal"),
        ("echo 'error: no libnccl'; echo more; exit 1", "no libnccl"),
        ("exit 3", "it ended with status 3"),
    ],
)
def test_a_rank_with_two_gpus_cannot_train_without_nccl(folder, monkeypatch, child, failure):
    script(folder / "child", f"ulimit -c 0; {child}")
    monkeypatch.setattr(collective, "_PROGRAM", [str(folder / "child")])
    assert collective.examine_collective(World(), placed(([0], [0]))) == (None, [])
    tried, found = collective.examine_collective(World(), placed(([0], [0, 1])))
    assert tried == collective.Collective("NCCL", failure)
    assert [each.severity for each in found] == ["fault"] * bool(failure)


@pytest.mark.parametrize("visible", [1, 2])
def test_slurm_is_blamed_for_nccl_only_if_ranks_see_none_but_their_own_gpus(visible):
    found = collective._finding("NCCL", "cause", placed(([0], [0]), ([1], [1]), visible=visible))
    assert found.severity == "warning"
    assert ("--gpu-bind=none" in found.remedy) == (visible == 1)
