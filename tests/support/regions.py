"""Makes the planner cut within samples that are far too small to need it, into parts of unequal size."""

import contextlib
import random
from unittest import mock

from autofit.planning import planner, samples
from autofit.planning.regions import grid_of
from autofit.planning.ways import Ways


@contextlib.contextmanager
def forced(seed=0, is_offloaded=False, across=1):
    """For a Trainer with `recompute=True`. Gives a list that gets the stages in parts of each plan."""
    draw, stages, divided = random.Random(seed), [], samples.Samples._divided

    def in_some_room(self, room):
        largest = max(value.nbytes for node in self._graph.nodes for value in node.outputs)
        return divided(self, largest * draw.choice([1, 4, 16, 1000]))

    def unequal(cells):
        edges = sorted({0, cells, *(draw.randint(1, cells) for _ in range(draw.randint(2, 4)))})
        return tuple(stop - start for start, stop in zip(edges, edges[1:]))

    def sized(self, sketch, parts):
        stretches = (nodes for nodes in sketch.stretches if nodes[0] in parts)
        sizes = {nodes[0]: unequal(grid_of(self._splits[node] for node in nodes).cells) for nodes in stretches}
        draft = self._drafter.draft(
            sketch._replace(own_sizes=sizes, across=dict.fromkeys(sizes, across)), self._request.config
        )
        stages.extend(stage for stage in draft.program.stages if stage.sizes)
        return draft, parts

    policy = [planner.Way(lambda ways: Ways.regions(ways, is_offloaded), 1, 1)]
    patches = (
        mock.patch.object(planner, "POLICY", policy),
        mock.patch.object(samples.Samples, "_divided", in_some_room),
        mock.patch.object(samples.Samples, "_sized", sized),
        mock.patch("autofit.planning.drafting._WORTH_OFFLOADING", 0),
    )
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield stages


def cut_operators(stages):
    return {node.op.name for stage in stages for node in stage.nodes}
