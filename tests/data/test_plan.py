"""Properties of the stream, the packing and the buckets."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.clips import frame_size
from reeltrain.data.loader import Packer
from reeltrain.data.order import ItemOrder

WAN = Geometry(16, Shape(4, 8, 8), Shape(1, 2, 2), masks_padding=True)

shapes = st.builds(Shape, st.sampled_from([1, 5, 9, 33]), st.sampled_from([16, 32, 48]), st.sampled_from([16, 48, 64]))
items = st.lists(st.tuples(shapes, st.integers(1, 3)), min_size=1, max_size=25)
geometries = st.builds(
    Geometry,
    stride=st.sampled_from([Shape(1, 1, 1), Shape(1, 8, 8), Shape(4, 8, 8), Shape(4, 16, 16)]),
    patch=st.sampled_from([Shape(1, 2, 2), Shape(2, 2, 2), Shape(4, 1, 1)]),
)


def trained_by_step(items, batch_size, ranks, budget, steps):
    """What all ranks together put through the model, with a fresh stream as after a restart."""
    order = ItemOrder([repeats for _, repeats in items], batch_size, seed=7)
    packer = Packer(WAN, budget)
    for step in steps:
        visits = order.visits(step)
        plan = packer.plan([items[visit.item][0] for visit in visits], ranks)
        yield [[[visits[index] for index in group] for group in groups] for groups in plan]


@given(items, st.integers(1, 12), st.integers(1, 9), st.integers(1, 300))
def test_each_epoch_trains_every_item_as_often_as_it_repeats(items, batch_size, ranks, budget):
    epoch = sum(repeats for _, repeats in items)
    plans = trained_by_step(items, batch_size, ranks, budget, range(1, 3 * epoch // batch_size + 2))
    visits = [visit for plan in plans for groups in plan for group in groups for visit in group]
    visits.sort(key=lambda visit: (visit.slot.step, visit.slot.index))
    for number in range(3):
        seen = sorted((visit.item, visit.number) for visit in visits[number * epoch : (number + 1) * epoch])
        assert seen == [(item, number * n + repeat) for item, (_, n) in enumerate(items) for repeat in range(n)]


@given(items, st.integers(1, 12), st.integers(1, 9), st.integers(1, 300), st.integers(0, 20))
def test_resuming_at_any_step_gives_the_same_batches(items, batch_size, ranks, budget, done):
    unbroken = list(trained_by_step(items, batch_size, ranks, budget, range(1, 24)))
    assert list(trained_by_step(items, batch_size, ranks, budget, range(done + 1, 24))) == unbroken[done:]


def test_epochs_and_seeds_have_their_own_orders():
    orders = {
        tuple(visit.item for visit in ItemOrder([1] * 30, 30, seed).visits(step)) for seed in (0, 1) for step in (1, 2)
    }
    assert len(orders) == 4


@given(st.lists(shapes, min_size=1, max_size=30), st.integers(1, 8), st.integers(1, 300))
def test_packing_keeps_to_the_budget_and_balances_ranks(shapes, ranks, budget):
    packer = Packer(WAN, budget)
    plan = packer.plan(shapes, ranks)
    for group in (group for groups in plan for group in groups):
        members = [shapes[index] for index in group]
        assert len(group) == 1 or WAN.tokens(members[0]) * len(group) <= budget
        assert len(set(members)) == 1
    work = [sum(packer.cost(shapes[index]) for group in groups for index in group) for groups in plan]
    assert max(work) - min(work) <= max(map(packer.cost, shapes)) + 1e-6


def test_short_clips_of_one_shape_fill_the_pass_that_a_long_one_needs_alone():
    shapes = [Shape(33, 64, 64), *[Shape(1, 64, 64)] * 10, *[Shape(1, 64, 48)] * 4]
    assert [len(group) for group in Packer(WAN, WAN.tokens(shapes[0])).plan(shapes, 1)[0]] == [1, 9, 1, 4]


@given(geometries, st.integers(1, 200))
def test_legal_lengths_follow_from_stride_times_patch(geometry, frames):
    legal = [
        n
        for n in range(1, 300)
        if (n - 1) % geometry.stride.frames == 0
        and ((n - 1) // geometry.stride.frames + 1) % geometry.patch.frames == 0
    ]
    assert geometry.legal_frames(frames) == max((n for n in legal if n <= frames), default=legal[0])


@given(geometries, st.integers(100, 2000), st.floats(0.3, 3.3), st.integers(256, 1024))
def test_buckets_are_legal_and_keep_area_and_aspect(geometry, side, aspect, resolution):
    own = (round(side * aspect), side)
    height, width = frame_size(geometry, own, None, resolution, None)
    assert (height % geometry.side_multiples[0], width % geometry.side_multiples[1]) == (0, 0)
    assert 0.75 <= height * width / resolution**2 <= 1
    assert 0.8 < height / width / aspect < 1.25


def test_wans_usual_sizes():
    sizes = [(1080, 1920), (1920, 1080), (720, 720), (100, 200)]
    expected = [(480, 832), (832, 480), (624, 624), (96, 192)]
    assert [frame_size(WAN, size, None, None, 480 * 832) for size in sizes] == expected
    assert Counter(frame_size(WAN, size, None, (64, 100), None) for size in sizes) == {(64, 96): 4}
