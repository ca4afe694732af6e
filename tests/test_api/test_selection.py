"""`names`, `exclude` and `rename`."""

import random
from fnmatch import fnmatchcase

import pytest

import pthrs
from pthrs._base.patterns import find_matches
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("backend")

MODEL, VALUES = fixtures.path("model.pth"), fixtures.expected("model.pth")
BIASES = ["layers.0.bias", "layers.1.bias"]


@pytest.mark.parametrize(
    ("keywords", "names"),
    [
        ({"names": BIASES[::-1]}, BIASES[::-1]),
        ({"names": (*BIASES, *BIASES)}, BIASES),
        ({"names": []}, []),
        ({"names": "*.bias"}, BIASES),
        ({"names": "layers.[!0].b?as"}, BIASES[1:]),
        ({"names": ["lm_*", BIASES[1], "*.bias"]}, ["lm_head.weight", *BIASES[::-1]]),
        ({"exclude": ["embed.*", "l*.weight"]}, BIASES),
        ({"names": "lm_head.weight"}, ["lm_head.weight"]),
        ({"names": "lm_head"}, ["lm_head.weight"]),
        ({"names": "*.1", "exclude": "layers.1.weight"}, BIASES[1:]),
        ({"exclude": ["embed", "layers"]}, ["lm_head.weight"]),
        ({"names": lambda name: "bias" in name}, BIASES),
        ({"names": lambda name: False}, []),
        ({"exclude": "*.weight"}, BIASES),
        ({"exclude": lambda name: "weight" in name}, BIASES),
        ({"names": "*.bias", "exclude": [BIASES[0], "embed.weight"]}, BIASES[1:]),
    ],
)
def test_selection(keywords, names):
    assert_same(pthrs.load(MODEL, **keywords), {name: VALUES[name] for name in names})


def test_a_name_that_looks_like_a_pattern_is_taken_as_it_is():
    data = forge.checkpoint({"w[0]": forge.tensor(1), "w0": forge.tensor(2)})
    assert list(pthrs.load(data, names="w[0]")) == ["w[0]"]
    assert list(pthrs.load(data, names=["w[0]", "w?"])) == ["w[0]", "w0"]


def test_one_error_lists_every_miss():
    absent = [f"absent{n}" for n in range(30)]
    with pytest.raises(KeyError) as caught:
        pthrs.load(MODEL, names=["embed.wieght", "*.bias", *absent], exclude=["lm_haed.*"])
    asked, nearest = str(caught.value).split("nearest")
    assert all(f"'{name}'" in asked for name in ["embed.wieght", "lm_haed.*", *absent])
    assert "*.bias" not in asked
    assert "'embed.weight'" in nearest
    assert "'lm_head.weight'" in nearest


def test_the_keys_of_index_and_out_are_not_patterns():
    with pthrs.open(MODEL) as checkpoint, pytest.raises(KeyError, match=r"'\*\.bias' or 'lm_\*'"):
        checkpoint.load(index={"*.bias": 0}, out={"lm_*": bytearray(4)})


@pytest.mark.parametrize("keyword", ["names", "exclude"])
@pytest.mark.parametrize("wanted", [["embed.wieght"], "embed.wieght", "Embed.weigh*"])
def test_a_miss_gives_the_nearest_names(keyword, wanted):
    with pytest.raises(KeyError, match=r"model\.pth.*nearest.*embed\.weight"):
        pthrs.load(MODEL, **{keyword: wanted})


def test_root_comes_first_and_rename_last():
    loaded = pthrs.load(
        fixtures.path("last.ckpt"),
        root="auto",
        names="*.bias",
        exclude=BIASES[:1],
        rename=str.upper,
    )
    assert_same(loaded, {"LAYERS.1.BIAS": VALUES["layers.1.bias"]})


def test_a_mapping_renames_only_its_keys_and_may_swap():
    loaded = pthrs.load(MODEL, rename=dict(zip(BIASES, BIASES[::-1], strict=True)))
    assert loaded.keys() == VALUES.keys()
    assert_identical(loaded[BIASES[0]], VALUES[BIASES[1]])


def test_a_rename_that_collides_or_gives_no_name():
    with pytest.raises(ValueError, match=r"both 'layers\.0\.bias' and 'layers\.1\.bias'"):
        pthrs.load(MODEL, rename={BIASES[0]: BIASES[1]})
    with pytest.raises(TypeError, match="must give a str"):
        pthrs.load(MODEL, rename=lambda name: None)


def test_what_is_not_selected_is_not_read():
    data = forge.flipped(fixtures.data("model.pth"), VALUES["embed.weight"].tobytes())
    assert_same(pthrs.load(data, names="*.bias"), {name: VALUES[name] for name in BIASES})
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(data)


def test_an_exact_name_leaves_out_what_lies_under_it():
    data = forge.checkpoint({"w": forge.tensor(1), "w.scale": forge.tensor(2)})
    assert list(pthrs.load(data, names="w")) == ["w"]
    assert list(pthrs.load(data, exclude="w")) == ["w.scale"]


def test_part_of_a_step_is_no_parent():
    with pytest.raises(KeyError, match="'layer'"):
        pthrs.load(MODEL, names="layer")


def test_rename_takes_the_longest_prefix_once():
    rename = {"layers.": "blocks.", "layers.1.": "layers.", "layers.1.bias": "b", "embed.": ""}
    loaded = pthrs.load(MODEL, exclude="lm_head", rename=rename)
    assert set(loaded) == {"weight", "blocks.0.weight", "blocks.0.bias", "layers.weight", "b"}
    assert_identical(loaded["layers.weight"], VALUES["layers.1.weight"])


def test_the_empty_prefix_fits_every_name():
    assert list(pthrs.load(MODEL, rename={"": "model."})) == [f"model.{name}" for name in VALUES]


@pytest.mark.parametrize("key", ["embed.wieght", "embed", "embedding.", "*.bias"])
def test_a_key_of_rename_must_fit_some_tensor(key):
    with pytest.raises(KeyError, match="rename's"):
        pthrs.load(MODEL, rename={key: "x"})
    with pthrs.open(MODEL) as checkpoint, pytest.raises(KeyError, match="rename's"):
        checkpoint.stream(rename={key: "x"})


def test_rename_and_dtype_may_match_only_what_is_not_selected():
    loaded = pthrs.load(MODEL, names=BIASES, rename={"embed.": ""}, dtype={"embed": "fp16"})
    assert_same(loaded, {name: VALUES[name] for name in BIASES})


def matched_slowly(pattern, names):
    if pattern in names:
        return [pattern]

    def lineage(name):
        return [name, *(name[:end] for end, letter in enumerate(name) if letter == ".")]

    under = [name for name in names if pattern in lineage(name)]
    return under or [n for n in names if any(fnmatchcase(path, pattern) for path in lineage(n))]


@pytest.mark.parametrize("together", [1, 500])
def test_patterns_agree_with_fnmatch_on_each_parent(together):
    rng = random.Random(0)
    names = dict.fromkeys("".join(rng.choices("ab.[]", k=rng.randint(0, 6))) for _ in range(150))
    patterns = ["".join(rng.choices("aab..*?[]!", k=rng.randint(0, 6))) for _ in range(500)]
    for start in range(0, len(patterns), together):
        some = patterns[start : start + together]
        assert find_matches(some, names) == [matched_slowly(pattern, names) for pattern in some]
