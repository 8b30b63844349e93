"""Chapter 04's loop as the forum has it, which fails although it retains."""

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from workshop.figures.features import chapter

program = showing.code(chapter.two_models)
failing = showing.code(chapter.two_models, "retain_graph")
graph = showing.graph(bt.replay(chapter.two_models, setup=chapter.tiny), "retain_graph")
error = showing.error(chapter.two_models, chapter.tiny())

_repaired = lessons.patched(
    chapter.two_models,
    """
+with torch.no_grad():
+    features = encoder(images)
 outputs = classifier(features[:1])
 loss = F.cross_entropy(outputs, labels[:1])
-loss.backward(retain_graph=True)
+loss.backward()
""",
)
fix = showing.edit(chapter.two_models, _repaired)
assert bt.replay(_repaired, setup=chapter.tiny).error is None
