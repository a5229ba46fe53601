from itertools import combinations
from random import Random

import pytest

from tiltyard_gateway.console.plots.scatter import Plot, Point


@pytest.mark.parametrize(("count", "spread"), [(3, 1), (12, 1), (50, 1), (50, 0)])
def test_every_point_has_a_label_of_its_own_inside_the_plot(count, spread):
    random = Random(count)
    names = [f"model {number} " + "x" * random.randrange(40) for number in range(count)]
    points = [Point(1 + spread * random.random(), spread * random.random(), e) for e in names]
    for drawing in Plot(points, "x", "y", wide=True).drawings:
        assert [each.name for each in drawing.labels] == names
        numbers = [each.number for each in drawing.labels if each.number]
        assert numbers == list(range(1, len(numbers) + 1))
        boxes = [each.box for each in drawing.labels]
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
        assert all(each.left >= 0 and each.right <= drawing.width for each in boxes)


def test_the_points_of_a_line_have_captions_where_there_is_room():
    points = [Point(x, 1, "", caption=str(x)) for x in (32, 1, 2, 4, 8, 16)]
    drawings = Plot(points, "x", "y", joined=True).drawings
    captions = {each.size: [point.caption for point in each.captioned] for each in drawings}
    assert captions == {"phone": ["1", "8", "16", "32"], "column": ["4", "8", "16", "32"]}
