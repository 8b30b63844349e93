"""What only the chapters need: their pictures, questions, memory tools and exercise checks."""

from backward_twice.lessons.exercises import check
from backward_twice.lessons.exercises.project import project_files, write_project
from backward_twice.lessons.memory import explore_memory, under_cap
from backward_twice.lessons.patching import patched
from backward_twice.lessons.pictures import show_dot, three_states
from backward_twice.lessons.plots import plot
from backward_twice.lessons.questions import ask, predict
from backward_twice.lessons.record import gpu_record
from backward_twice.lessons.rerunning import rerun
from backward_twice.lessons.sessions import session
from backward_twice.lessons.switches import switchboard
from backward_twice.lessons.terminal import terminal
from backward_twice.lessons.workbenches import workbench

__all__ = [
    "ask",
    "check",
    "explore_memory",
    "gpu_record",
    "patched",
    "plot",
    "predict",
    "project_files",
    "rerun",
    "session",
    "show_dot",
    "switchboard",
    "terminal",
    "three_states",
    "under_cap",
    "workbench",
    "write_project",
]
