"""The model of the exercise that learners repair with the library."""

from tools.workshop import showing
from tools.workshop.running import ChapterExercise

_starter = ChapterExercise.find("13-hunt-2").starter
model = showing.code(showing.passage(_starter, "def forward", "def train"), "self.level =")
