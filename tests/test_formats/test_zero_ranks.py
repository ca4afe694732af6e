"""DeepSpeed's folders, forged: the layouts that are rare, and those that must be refused."""

import numpy as np
import pytest

import pthrs
from support import forge, ranks
from support.fixtures import assert_identical, assert_same
from support.ranks import model_file, optimizer_file

pytestmark = pytest.mark.usefixtures("backend")

MODEL = ranks.numbers(a=(5, 7), b=(3, 4, 5), c=(2,), d=(9,), frozen=(3, 3))
GROUPS = [{name: MODEL[name] for name in group} for group in ("ab", "cd")]
FROZEN, BUFFERS = {"frozen": MODEL["frozen"]}, {"steps": np.array([3, 4])}
STATES = "mp_rank_00_model_states.pt"
KEYS = {2: "single_partition_of_fp32_groups", 3: "fp32_flat_groups"}


def saved(stage, count=3, **keywords):
    return ranks.zero(stage, count, GROUPS, FROZEN, BUFFERS, **keywords)


def state(files, rank):
    return files[optimizer_file(rank)]["optimizer_state_dict"]


def refuses(folder, files, match, error=pthrs.CorruptCheckpointError, **options):
    with pytest.raises(error, match=match):
        pthrs.open(ranks.write(folder, files, **options))


@pytest.mark.parametrize(("stage", "count"), [(1, 1), (1, 11), (2, 3), (3, 1), (3, 4), (3, 11)])
def test_ranges_that_end_inside_rows_become_rectangles(tmp_path, stage, count):
    with pthrs.open(ranks.write(tmp_path, saved(stage, count, cuts=(2, 2, 5)))) as checkpoint:
        assert checkpoint.format == "zero"
        assert_same(checkpoint.load(), MODEL | BUFFERS)
        assert_identical(checkpoint.read("b", index=np.s_[::-1, 1:, 3]), MODEL["b"][::-1, 1:, 3])
        covered = np.zeros((3, 4, 5), int)
        for offsets, shape, file, rank in checkpoint.tensors["b"].pieces:
            covered[tuple(map(slice, offsets, np.add(offsets, shape)))] += 1
            assert file == optimizer_file(rank)
        assert (covered == 1).all()


def test_damage_to_the_moments_goes_unread_and_damage_to_the_weights_does_not(tmp_path):
    files = ranks.contents(saved(2))
    file, moment = optimizer_file(1), np.float32(-1.5).tobytes()
    ranks.write(tmp_path, files | {file: forge.flipped(files[file], moment)})
    assert_same(pthrs.load(tmp_path, verify=True), MODEL | BUFFERS)
    ranks.write(tmp_path, {file: forge.flipped(files[file], MODEL["b"][0, 0].tobytes())})
    with pytest.raises(pthrs.CorruptCheckpointError, match=rf"{file}.*CRC"):
        pthrs.load(tmp_path)


def test_padding_between_parameters_is_passed_over(tmp_path):
    padded = {"a": MODEL["a"], "gap": np.zeros(1, np.float32), "d": MODEL["d"]}
    files = ranks.zero(2, 4, [padded])
    del files[STATES]["param_shapes"][0]["gap"], files[STATES]["module"]["gap"]
    for rank in range(4):
        state(files, rank)["param_alignment_paddings"] = [[1, 0]]
    assert_same(pthrs.load(ranks.write(tmp_path, files)), {n: MODEL[n] for n in "ad"})


@pytest.mark.parametrize("stage", [2, 3])
def test_second_names_are_tied_to_the_master_weights(tmp_path, stage):
    files = saved(stage)
    for model in (own for own in files.values() if "module" in own):
        model["shared_params"] = {"head": "a", "lost": "excluded"}
        model["module"] |= {"head": forge.tensor(0 * MODEL["a"][: 5 * (stage == 2)])}
        model["module"]["again"] = model["module"]["d"]
    with pthrs.open(ranks.write(tmp_path, files)) as checkpoint:
        wanted = MODEL | BUFFERS | {"head": MODEL["a"], "again": MODEL["d"]}
        assert_same(checkpoint.load(), wanted)
        assert [checkpoint.tensors[name].alias_of for name in ("head", "again")] == ["a", "d"]


def test_a_placeholder_does_not_pass_for_a_weight(tmp_path):
    files = saved(3)
    for rank in range(3):
        files[model_file(rank)]["module"]["idle"] = forge.tensor(np.zeros(0, np.float32))
    arrays, (warned,) = ranks.loaded(ranks.write(tmp_path, files))
    assert_same(arrays, MODEL | BUFFERS)
    assert "left out" in warned
    assert "'idle'" in warned


@pytest.mark.parametrize(
    ("stage", "gone"),
    [(2, optimizer_file(rank)) for rank in range(3)]
    + [(2, STATES), (3, optimizer_file(2)), (3, model_file(0)), (3, model_file(2))],
)
def test_a_missing_file_is_named(tmp_path, stage, gone):
    files = saved(stage)
    del files[gone]
    refuses(tmp_path, files, f"missing.*{gone}|{gone}.*missing")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("named", [True, False])
def test_a_copy_of_one_rank_does_not_pass_for_another(tmp_path, stage, named):
    files = ranks.contents(ranks.zero(stage, 3, [ranks.numbers(w=(6, 4))]), named)
    files[optimizer_file(2)] = files[optimizer_file(1)]
    refuses(tmp_path, files, f"{optimizer_file(2)}.*repeated|repeated.*{optimizer_file(2)}")


def test_ranks_that_say_who_they_are_may_hold_the_same_values(tmp_path):
    ones = {"w": np.ones((6, 4), np.float32)}
    assert_same(pthrs.load(ranks.write(tmp_path, ranks.zero(3, 3, [ones]))), ones)


def test_what_an_earlier_run_left_is_noticed(tmp_path):
    refuses(tmp_path / "a", saved(2, 4) | saved(2, 3), f"{optimizer_file(3)}.*another run")
    twice = saved(2) | {f"bf16_{optimizer_file(0)}": saved(2)[optimizer_file(0)]}
    refuses(tmp_path / "b", twice, "rank 0 is repeated.*bf16_zero")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("partition_count", 4, "number of ranks"),
        ("base_optimizer_state", {"state": {0: {"step": 8}}}, "step"),
        ("base_optimizer_state", {"state": {0: {"step": forge.tensor(7.0)}}}, "step"),
    ],
)
def test_a_rank_of_another_save_is_named(tmp_path, stage, key, value, cause):
    state(files := saved(stage), 1)[key] = value
    refuses(tmp_path, files, f"{optimizer_file(1)}.*another run.*{cause}")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("rank", "length"), [(0, 31), (1, 31), (1, 33), (2, 20), (2, 40)])
def test_a_vector_of_the_wrong_length_is_named(tmp_path, stage, rank, length):
    state(files := saved(stage), rank)[KEYS[stage]][0] = forge.tensor(np.ones(length, np.float32))
    refuses(tmp_path, files, f"{optimizer_file(rank)}.*has {length} elements")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("global_steps", 8, "global_steps"),
        ("frozen_param_fragments", {"frozen": forge.tensor(np.ones(4, "f"))}, "4 elements"),
        ("frozen_param_fragments", {"frozen": forge.tensor(np.ones(3, "e"))}, "float16"),
        ("frozen_param_fragments", {"other": forge.tensor(np.ones(3, "f"))}, "lacks"),
    ],
)
def test_a_models_file_of_another_save_is_named(tmp_path, key, value, cause):
    (files := saved(3))[model_file(2)][key] = value
    refuses(tmp_path, files, f"{model_file(2)}.*another run.*{cause}")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "expert parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
        ("offloaded_tensors/rank0/1.tensor.swp", "NVMe"),
    ],
)
def test_layouts_that_the_files_do_not_determine_are_refused(tmp_path, file, cause):
    match = f"{cause}.*{file.partition('/')[0]}"
    refuses(tmp_path, saved(2) | {file: {}}, match, pthrs.UnsupportedError)


@pytest.mark.parametrize(
    ("key", "value"), [("partition_count", [3, 1]), ("ds_zero_partition_groups", [{}])]
)
def test_experts_under_the_usual_names_are_refused(tmp_path, key, value):
    state(files := saved(2), 0)[key] = value
    refuses(tmp_path, files, f"{optimizer_file(0)}.*expert", pthrs.UnsupportedError)


def test_one_of_several_tensor_parallel_ranks_is_refused(tmp_path):
    (files := saved(2))[STATES]["mp_world_size"] = 2
    refuses(tmp_path, files, f"{STATES}.*tensor parallelism", pthrs.UnsupportedError)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("shapes", [None, [{"a": (-1,)}], [{"a": (1 << 62,), "b": (1 << 62,)}], []])
def test_impossible_shapes_are_an_error(tmp_path, stage, shapes):
    (files := saved(stage))[model_file(0) if stage == 3 else STATES]["param_shapes"] = shapes
    refuses(tmp_path, files, "model_states.pt")


@pytest.mark.parametrize(("stage", "file"), [(2, optimizer_file(1)), (3, model_file(0))])
def test_one_ranks_file_warns_and_names_the_folder(tmp_path, stage, file):
    with (
        pthrs.open(ranks.write(tmp_path, saved(stage)) / file) as checkpoint,
        pytest.warns(pthrs.CheckpointWarning, match="one rank's part") as caught,
    ):
        checkpoint[next(iter(checkpoint))]
    assert str(caught[0].message).endswith(f"open their folder {str(tmp_path)!r}")


def test_an_optimizers_file_with_nothing_to_merge_it_with_is_read_as_it_is(tmp_path):
    file = optimizer_file(1)
    arrays, warned = ranks.loaded(ranks.write(tmp_path, {file: saved(2)[file]}) / file)
    assert f"optimizer_state_dict.{KEYS[2]}.0" in arrays
    assert warned == []


def test_the_models_own_file_is_whole_before_stage_3(tmp_path):
    assert ranks.loaded(ranks.write(tmp_path, saved(2)) / STATES)[1] == []


def with_state_dict(stage, trained, change):
    files = ranks.zero(stage, 2, [trained])
    for model in (own for own in files.values() if "module" in own):
        model["module"] = change(model["module"])
    return files


@pytest.mark.parametrize("stage", [2, 3])
def test_master_weights_go_by_their_names_without_torchs_wrapper(tmp_path, stage):
    name = "1._checkpoint_wrapped_module.weight"
    files = with_state_dict(stage, {name: MODEL["a"]}, lambda own: {"1.weight": own[name]})
    assert_same(pthrs.load(ranks.write(tmp_path, files)), {"1.weight": MODEL["a"]})


@pytest.mark.parametrize("stage", [2, 3])
def test_two_names_that_differ_only_by_torchs_wrapper_are_refused(tmp_path, stage):
    trained = {"1._checkpoint_wrapped_module.weight": MODEL["a"], "1.weight": MODEL["a"] + 1}
    files = with_state_dict(stage, trained, lambda own: {"1.weight": own["1.weight"]})
    with pytest.raises(pthrs.CorruptCheckpointError, match="lists a parameter twice"):
        pthrs.load(ranks.write(tmp_path, files))


def test_a_parameter_that_a_hook_renamed_is_warned_of(tmp_path):
    files = with_state_dict(2, {"a": MODEL["a"]}, lambda own: {"renamed": own["a"]})
    arrays, (warned,) = ranks.loaded(ranks.write(tmp_path, files))
    assert_identical(arrays["a"], MODEL["a"])
    assert "master weights 'a'" in warned
    assert "'renamed'" in warned


@pytest.mark.parametrize("stage", [2, 3])
def test_the_structure_has_the_extra_state(tmp_path, stage):
    extra = {"_extra_state": {"k": 3, "scale": forge.tensor(MODEL["c"])}}
    folder = ranks.write(
        tmp_path / "in", with_state_dict(stage, GROUPS[0], lambda own: extra | own)
    )
    assert_same(pthrs.load(folder), {"_extra_state.scale": MODEL["c"]} | GROUPS[0])
    pthrs.rewrite(folder, tmp_path / "out.pt")
    for source in (folder, tmp_path / "out.pt"):
        expected = {"_extra_state": {"k": 3, "scale": MODEL["c"]}} | GROUPS[0]
        np.testing.assert_equal(whole := pthrs.load_object(source), expected)
        assert list(whole) == list(expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_frozen_during_training_is_its_master_weight(tmp_path, stage):
    files = ranks.zero(stage, 3, GROUPS, FROZEN | {"a": MODEL["a"] * 1.01})
    assert_same(pthrs.load(ranks.write(tmp_path, files)), MODEL)


def test_the_second_name_of_an_excluded_frozen_weight_is_left_out_too(tmp_path):
    files = ranks.zero(3, 2, GROUPS[:1])
    for rank in range(2):
        files[model_file(rank)]["module"]["head"] = forge.tensor(np.zeros(0, np.float32))
        files[model_file(rank)]["shared_params"] = {"head": "embed"}
    pthrs.convert(ranks.write(tmp_path / "in", files), tmp_path / "out.safetensors")
    assert_same(pthrs.load(tmp_path / "out.safetensors"), GROUPS[0])


def with_ulysses(stage, count):
    """Pairs of ranks share a sequence, and are numbered as tensor parallelism would be."""
    files = {}
    for name, content in saved(stage, count).items():
        content = content | {"mp_world_size": 2} if "module" in content else content
        if name == STATES:
            files |= dict.fromkeys([STATES, STATES.replace("_00_", "_01_")], content)
        else:
            files[name.replace("_00_", f"_0{int(name.split('_')[3]) % 2}_")] = content
    return files


@pytest.mark.parametrize(("stage", "count"), [(2, 2), (3, 2), (3, 4)])
def test_sequence_parallel_ranks_are_merged(tmp_path, stage, count):
    assert_same(pthrs.load(ranks.write(tmp_path, with_ulysses(stage, count))), MODEL | BUFFERS)


def test_a_missing_sequence_parallel_rank_is_noticed(tmp_path):
    files = with_ulysses(3, 4)
    del files[optimizer_file(2)]
    refuses(tmp_path, files, "rank 2 is missing")
