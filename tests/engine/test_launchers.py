"""Each launcher is imitated by the variables that its manual or its source says it sets."""

import math
import os
import subprocess
import sys

import pytest

import feedline as fl
from feedline import linux
from feedline.engine.machine import cpu_share

SRUN = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4 SLURM_NODEID=0"
PROMPT = f"{SRUN} SLURM_JOB_NAME=bash SLURM_PTY_PORT=4000"
PROXY = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1"
SBATCH = "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=64 SLURM_NTASKS_PER_NODE=64 SLURM_CPUS_ON_NODE=64"
LIGHTNING = "NODE_RANK=0 LOCAL_RANK=3 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1"


def launch(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


def own_part():
    return list(fl.Loader(fl.source(range(8)).shard(tail="keep"), workers=0))


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        (SRUN, [0, 4]),
        (f"{PROMPT} SLURM_PROCID=2", [2, 6]),
        (f"{PROMPT} SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1", list(range(8))),
        (f"{PROMPT} RANK=1 WORLD_SIZE=2", [1, 3, 5, 7]),
        (f"{PROMPT} PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", [0, 2, 4, 6]),
        (f"{PROXY} PMI_RANK=3 PMI_SIZE=4", [3, 7]),
        (f"{PROMPT} {LIGHTNING}", [3, 7]),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, part):
    launch(monkeypatch, variables)
    assert own_part() == part


@pytest.mark.parametrize(
    "variables",
    [
        PROMPT,
        f"{SRUN} SLURM_JOB_NAME=interactive",
        f"{PROMPT} PMI_RANK=0 PMI_SIZE=4",
        SBATCH,
        f"{PROXY} {LIGHTNING} MASTER_ADDR=node1",
    ],
)
def test_variables_about_another_process_give_no_rank(monkeypatch, variables):
    launch(monkeypatch, variables)
    with pytest.raises(fl.FeedlineError, match="can't tell which rank"):
        own_part()


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_an_srun_typed_at_the_prompt_starts_real_tasks(monkeypatch):
    def part_under_task(task_input):
        with subprocess.Popen(["sleep", "60"], stdin=task_input) as task:
            try:
                launch(monkeypatch, f"{PROMPT} SLURM_TASK_PID={task.pid}")
                return own_part()
            finally:
                task.kill()

    assert part_under_task(subprocess.PIPE) == [0, 4]
    keyboard, terminal = os.openpty()
    with open(keyboard), open(terminal), pytest.raises(fl.FeedlineError, match="can't tell which rank"):
        part_under_task(terminal)


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "share"),
    [
        ("", 64, math.inf, 64),
        ("LOCAL_WORLD_SIZE=4", 64, math.inf, 16),
        ("LOCAL_WORLD_SIZE=4", 32, 8, 2),
        ("LOCAL_WORLD_SIZE=4", 2, math.inf, 1),
        (f"{SRUN} SLURM_CPUS_ON_NODE=32", 8, math.inf, 8),  # bound to its own cores
        (f"{SRUN} SLURM_CPUS_ON_NODE=32", 32, math.inf, 8),  # unbound
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=1", 64, math.inf, 16),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2", 64, math.inf, 32),
        (PROMPT, 32, math.inf, 32),
        (SBATCH, 64, math.inf, 64),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 32, math.inf, 8),  # four ranks on each socket
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", 1, math.inf, 1),
        (f"{PROXY} MPI_LOCALNRANKS=4 SLURM_CPUS_ON_NODE=16", 16, math.inf, 4),
        (LIGHTNING, 64, math.inf, 16),
        (f"{SBATCH} {LIGHTNING}", 32, math.inf, 8),
    ],
)
def test_local_ranks_share_the_cpus(monkeypatch, variables, allowed, quota, share):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(linux, "cpu_quota", lambda: quota)
    launch(monkeypatch, variables)
    assert cpu_share() == share
