"""The check that pieces tile a tensor, against counting every element."""

import random

import numpy as np

from pthrs._table.tiling import find_flaw, untiled
from pthrs._table.vectors import padded


def cut_up(rng, shape):
    pieces = [((0,) * len(shape), shape)]
    for _ in range(rng.randrange(8) if shape else 0):
        offsets, sizes = pieces.pop(rng.randrange(len(pieces)))
        axis = rng.randrange(len(shape))
        cut = rng.randint(0, sizes[axis])
        for start, length in ((0, cut), (cut, sizes[axis] - cut)):
            pieces.append(
                (
                    (*offsets[:axis], offsets[axis] + start, *offsets[axis + 1 :]),
                    (*sizes[:axis], length, *sizes[axis + 1 :]),
                )
            )
    return pieces


def test_finds_the_first_element_not_held_exactly_once():
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        shape = tuple(rng.randrange(6) for _ in range(rng.randrange(5)))
        pieces = cut_up(rng, shape)
        if rng.random() < 0.4:
            pieces.pop(rng.randrange(len(pieces)))
        if rng.random() < 0.4:
            pieces.append(rng.choice(cut_up(rng, shape)))
        counts = np.zeros(shape, int)
        for offsets, sizes in pieces:
            counts[tuple(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))] += 1

        flaw = find_flaw(shape, pieces)
        if (counts == 1).all():
            outcomes.add("tiled")
            assert flaw is None
        else:
            element = np.argwhere(counts != 1)[0].tolist()
            count = counts[tuple(element)]
            outcomes.add(word := "overlap" if count else "gap")
            assert flaw.text.endswith(f"{word} at element {element}")
            assert len(flaw.pieces) == count
    assert outcomes == {"tiled", "gap", "overlap"}


def test_accepts_a_pinwheel_that_no_straight_cut_divides():
    arms = [((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1))]
    assert find_flaw((3, 3), [*arms, ((1, 1), (1, 1))]) is None
    assert "gap at element [1, 1]" in find_flaw((3, 3), arms).text


def test_names_a_piece_that_lies_outside():
    for stray in [((3,), (2,)), ((-1,), (1,)), ((2,), (-1,)), ((0, 0), (1, 1))]:
        flaw = find_flaw((4,), [((0,), (4,)), stray])
        assert "outside" in flaw.text
        assert flaw.pieces == (1,)


def test_copes_with_many_pieces_and_many_axes():
    strips = [((at, 0), (1, 7)) for at in range(30_000)]
    assert find_flaw((30_000, 7), strips) is None
    stairs = [((1,) * n + (0,) * (60 - n), (1,) * (n + 1) + (2,) * (59 - n)) for n in range(60)]
    assert find_flaw((2,) * 60, stairs).text.endswith(f"gap at element {[1] * 60}")


def test_many_tensors_at_once_get_the_verdict_of_each():
    rng, shapes, pieces, flawed = random.Random(1), [], [], []
    for whole in range(500):
        shape = tuple(rng.randrange(1, 6) for _ in range(rng.randrange(5)))
        boxes = cut_up(rng, shape)[rng.random() < 0.3 :]
        if rng.random() < 0.3:
            boxes.append(rng.choice(cut_up(rng, tuple(n + rng.randrange(2) for n in shape))))
        boxes = [box for box in boxes if 0 not in box[1]]
        shapes.append(shape)
        pieces += [(whole, *box) for box in boxes]
        flawed.append(find_flaw(shape, boxes) is not None)
    wholes, corners, sizes = zip(*pieces, strict=True)
    matrices = padded(corners, 0, 4)[0], padded(sizes, 1, 4)[0]
    assert untiled(padded(shapes, 1, 4)[0], np.array(wholes), *matrices).tolist() == flawed
    assert 100 < sum(flawed) < 400
