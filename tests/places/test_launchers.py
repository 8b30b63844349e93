"""Two real ranks over gloo on loopback, and code that is installed."""

import json
import socket

import pytest

from tests.support.forking import command, python

TRAIN = """\
import os
import torch
import torch.distributed as dist


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    cell = torch.nn.parallel.DistributedDataParallel(torch.nn.RNNCell(2, 2))
    state = torch.zeros(3, 2)
    for x in torch.randn(3, 3, 2):
        state = cell(x, state)
        state.sum().backward()
        if str(rank) not in os.environ["BROKEN"]:
            state = state.detach()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), os.path.abspath("store"))
    else:
        torch.multiprocessing.spawn(train, [os.path.abspath("store")], nprocs=2)
"""
RUN = ("-m", "backward_twice", "run", "--json", "report.json", "train.py")
LAUNCHERS = {
    "torchrun": "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
    "accelerate": (
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        "--main_process_port {}"
    ),
    "spawn": "",
}


def launch(folder, launcher, broken):
    (folder / "train.py").write_text(TRAIN)
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = LAUNCHERS[launcher].format(free.getsockname()[1]).split()
    outcome = python(
        *words, *RUN, folder=folder, BROKEN=broken, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)
    )
    outcome.findings = json.loads((folder / "report.json").read_bytes())["findings"]
    return outcome


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("launcher", "broken", "seen"),
    [
        *((each, "01", "Seen in ranks 0 and 1.") for each in LAUNCHERS),
        ("torchrun", "1", "Seen in rank 1."),
    ],
)
def test_a_launch_gives_one_report(tmp_path, launcher, broken, seen):
    outcome = launch(tmp_path, launcher, broken)
    assert outcome.code != 0
    assert outcome.err.count("-- backward-twice") == 1, outcome.err
    assert (len(outcome.findings), outcome.first["carried_by"][0]) == (1, "state")
    assert seen in outcome.first["remarks"]


@pytest.mark.thorough
def test_a_launch_with_no_mistake_ends_well_and_says_nothing(tmp_path):
    outcome = launch(tmp_path, "torchrun", "")
    assert (outcome.code, outcome.findings) == (0, [])
    assert "-- backward-twice" not in outcome.err


@pytest.mark.thorough
def test_an_installed_package_can_be_marked_as_ones_own(tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "trainer.py").write_text(
        "import torch\n"
        "def train():\n"
        "    weight, state = torch.ones(2, requires_grad=True), torch.ones(2)\n"
        "    for _ in range(2):\n"
        "        state = (state * weight).tanh()\n"
        "        state.sum().backward()\n"
    )
    (tmp_path / "main.py").write_text("import trainer\ntrainer.train()\n")

    def created(*flags):
        run = ("-m", "backward_twice", "run", "--json", "out.json", *flags, "main.py")
        python(*run, folder=tmp_path, PYTHONPATH=str(installed))
        return json.loads((tmp_path / "out.json").read_bytes())["findings"][0]["created"]

    assert created()["file"].endswith("main.py")
    assert created("--own", "trainer") == {"file": str(installed / "trainer.py"), "line": 5}


def test_a_package_that_does_not_exist_is_refused():
    outcome = command("run", "--own", "absent", "main.py")
    assert outcome.code == 2
    assert "no package to import under the name 'absent'" in outcome.err
