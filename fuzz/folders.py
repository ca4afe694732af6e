"""An Atheris target: indexes, distributed checkpoints and the choice of weights in a folder."""

import gzip
import io
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import damage
import fsspec
import harness
import layouts
import numpy as np
from harness import BACKENDS, LIMITS, attempt, digest, pthrs, require_same

from support import folders, forge

KEPT = Path(__file__).parent / "artifacts" / "folder"
OUTSIDE = "outside the folder"
BY_TORCH = list(map(layouts.by_torch, folders.FORMATS))


class Choices(random.Random):
    """Takes each choice from the input's next bytes, so that the fuzzer steers them all."""

    def __init__(self, data):
        super().__init__(0)
        self.data = io.BytesIO(data)

    def getrandbits(self, count):
        data = self.data.read((count + 7) // 8)
        return int.from_bytes(data, "little") % (1 << count) if data else super().getrandbits(count)

    def random(self):
        return self.getrandbits(8) / 256


class Opened(NamedTuple):
    files: list
    #: The result of `load`, or its class of error.
    arrays: dict | type
    #: What can be read in spite of damage.
    rest: dict | type
    facts: list


def read(source, backend, thorough=False, **choice):
    try:
        checkpoint = pthrs.open(source, backend=backend, limits=LIMITS, **choice)
    except KeyError:
        assert choice, "nothing was asked for by name"
        return KeyError
    with checkpoint:
        rest = arrays = attempt(checkpoint.load)
        if isinstance(arrays, type):
            rest = attempt(partial(checkpoint.load, errors="skip"))
        facts = []
        if thorough:
            names = [name for name, info in checkpoint.tensors.items() if info.shape][:2]
            for name in names:
                part = attempt(partial(checkpoint.read, name, index=np.s_[..., ::-2], mmap=True))
                if isinstance(rest, dict) and name in rest:
                    require_same("a slice and the whole", part, rest[name][..., ::-2])
            facts = [checkpoint.format, checkpoint.globals, dict(checkpoint.tensors)]
            facts += [attempt(checkpoint.structure), attempt(checkpoint.verify)]
        return Opened(list(checkpoint.files), arrays, rest, facts)


def by_name(arrays):
    return digest(dict(sorted(arrays.items())), {})


def expected(sets, member=None, variant=None):
    """The set that must be chosen, where the libraries or the lack of a rival settle that."""
    here = [s for s in sets if s.below == (f"{member}/" if member else "")]
    if len(sets) == len(here) == 1 and variant in (None, here[0].variant):
        return here[0]
    hubs = [s for s in here if s.kind == "hub"]
    if len({s.family for s in hubs}) != 1 or any(s.kind in ("dcp", "offsets") for s in here):
        return None
    lone = variant is None and len({s.variant for s in hubs}) == 1
    if lone and hubs[0].variant and len(hubs) < len(here):
        return None
    fitting = [s for s in hubs if lone or s.variant == variant]
    return min(fitting, key=lambda s: s.preference, default=None)


def check_sound(sets, choice, result, warnings):
    """The result is one whole set, the right one, with a warning if another model is left out."""
    wanted = expected(sets, **choice)
    if isinstance(result, type):
        assert wanted is None, f"{result} in place of {list(wanted.files)}"
        return
    assert isinstance(result.arrays, dict), f"{result.arrays} from sound files"
    found = [s for s in sets if by_name(s.arrays) == by_name(result.arrays)]
    assert found, f"no set has the values {result.arrays}"
    chosen = found[0]
    assert wanted in (None, chosen), f"{list(chosen.files)} in place of {list(wanted.files)}"
    assert set() < set(result.files) <= set(chosen.files), result.files
    assert choice.get("variant") in (None, chosen.variant), "it is not the variant asked for"
    assert chosen.below.startswith(choice.get("member", "")), "it is not the member asked for"
    others = [s for s in sets if s is not chosen and s.below.startswith(choice.get("member", ""))]
    others = [s for s in others if not is_another_form(s, chosen)]
    # An index beside one file of its own format may be stale, or the file may be.
    doubled = len({(s.below, s.variant, s.preference // 2) for s in sets}) < len(sets)
    assert others or doubled or not warnings, warnings
    if chosen.kind == "dcp":  # Torch files beside one are taken for a trainer's state.
        others = [s for s in others if s.kind == "hub" or min(s.files).endswith(".safetensors")]
    if others:
        assert warnings, f"{[list(s.files) for s in others]} are left out in silence"


def is_another_form(one, other):
    same_place = (one.below, one.family) == (other.below, other.family)
    return same_place and one.kind == other.kind == "hub"


def check_after_loss(weights, result, warnings):
    """No value is wrong, and none is left out in silence."""
    if isinstance(result, type) or isinstance(result.rest, type):
        return
    # Shards with saved offsets declare no full shapes, so a missing last one cannot be noticed.
    noticeable = weights.kind != "offsets"
    for name, array in result.rest.items():
        part = ... if noticeable else tuple(map(slice, array.shape))
        require_same(f"{name} and what was saved", array, np.asarray(weights.arrays[name][part]))
    assert warnings or not noticeable or result.rest.keys() == weights.arrays.keys()


def elsewhere(files, rng):
    """The same files in an archive or at a URL, in another order, and what precedes their names."""
    entries = rng.sample(sorted(files.items()), len(files))
    kind, top = rng.randrange(4), rng.choice(["", "./", "top/"])
    if kind == 0:
        store = fsspec.filesystem("memory")
        store.store.clear()
        store.pipe({f"/folder/{name}": data for name, data in entries})
        return "memory://folder", ""
    entries = [(top + name, data) for name, data in entries]
    if kind == 1:
        return forge.zipped(entries, deflate=rng.random() < 0.5), top
    return forge.tarred(entries) if kind == 2 else gzip.compress(forge.tarred(entries), 1), top


def gist(result, warnings):
    """What does not depend on where the files are, as the reason for a refusal may."""
    return "refused" if isinstance(result, type) else [result.arrays, result.rest, bool(warnings)]


def check_elsewhere(files, choice, local, rng):
    source, top = elsewhere(files, rng)
    if "member" in choice:
        choice = choice | {"member": top.removeprefix("./") + choice["member"]}
    moved = harness.watched(partial(read, source, rng.choice(BACKENDS), **choice))
    require_same(f"the folder and {source!a:.40}", gist(*local), gist(*moved))


def compare(scratch, data):
    rng, folder = Choices(data), scratch / "folder"
    state = rng.choice(["sound", "sound", "lost", "garbled", "garbled", "garbled"])
    sets, files = layouts.Layouts(rng, scratch).folder()
    if state == "lost":
        sets, files = sets[:1], dict(sets[0].files)
        damage.lose(files, rng.choice(sorted(files)), rng)
    elif state == "garbled" and rng.random() < 0.25:
        sets = [layouts.Layouts(rng, scratch).dcp(damage.spoil_rank)]
        files = sets[0].files
    elif state == "garbled":
        files = dict(rng.choice([files, sets[0].files, sets[0].files, rng.choice(BY_TORCH)]))
        for _ in range(rng.choice([1, 1, 2, 4])):
            if files:
                damage.garble(files, rng)
    choice = {}
    if rng.random() < 0.2:
        choice["variant"] = rng.choice(sets).variant or "fp16"
    if (below := rng.choice(sets).below) and rng.random() < 0.7:
        choice["member"] = below.rstrip("/")
    elif state == "garbled" and rng.random() < 0.1:
        choice["member"] = rng.choice([*sorted(files), damage.PLACES[0]])

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    try:
        python, rust = (harness.watched(partial(read, folder, b, True, **choice)) for b in BACKENDS)
        require_same("the backends", [python[0], len(python[1])], [rust[0], len(rust[1])])
        if isinstance(rust[0], Opened) and isinstance(rust[0].rest, dict):
            assert OUTSIDE not in rust[0].rest, "a file outside the folder was read"
        if state == "sound":
            check_sound(sets, choice, *rust)
        elif state == "lost":
            check_after_loss(sets[0], *rust)
        if files:
            check_elsewhere(files, choice, rust, rng)
        if rng.random() < 0.05:
            harness.require_same_memory(folder)
    except Exception as error:
        shutil.rmtree(KEPT, ignore_errors=True)
        shutil.copytree(folder, KEPT)
        error.add_note(f"{KEPT} is {state}, was opened with {choice}, and holds {sorted(files)!a}")
        raise


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "outside.bin").write_bytes(folders.saved({OUTSIDE: np.ones(1)}))
        harness.run(partial(compare, Path(scratch)))
