"""safetensors shards whose headers give each piece's offsets."""

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders
from support.fixtures import assert_identical, assert_same
from support.folders import write_pieces

pytestmark = pytest.mark.usefixtures("backend")

W = np.arange(24, dtype="float32").reshape(6, 4)


def test_reads_what_two_ranks_wrote():
    with pthrs.open(folders.FOLDER / "saved_offsets") as checkpoint:
        folders.assert_is_model(checkpoint.load())
        assert checkpoint.format == "safetensors"
        assert checkpoint.metadata == {"format": "pt", "DCP_VERSION": "1.0"}
        assert checkpoint.tensors["columns"].pieces == (
            ((0, 0), (3, 3), "shard-00001-model-00001-of-00001.safetensors", 0),
            ((0, 3), (3, 2), "shard-00002-model-00001-of-00001.safetensors", 1),
        )


def test_one_shard_alone_warns(tmp_path):
    write_pieces(tmp_path / "a.safetensors", w=([2, 0], W[2:]))
    with pytest.warns(pthrs.CheckpointWarning, match="one rank's shard"):
        assert_identical(pthrs.load(tmp_path / "a.safetensors")["w"], W[2:])


def test_files_may_have_any_names_and_order(tmp_path):
    write_pieces(tmp_path / "a.safetensors", w=([2, 0], W[2:]))
    write_pieces(tmp_path / "b.safetensors", w=([0, 0], W[:2]))
    assert_identical(pthrs.load(tmp_path)["w"], W)


@pytest.mark.parametrize(
    ("offsets", "array", "message"),
    [
        ([3, 0], W[3:], r"gap at element \[2, 0\]"),
        ([1, 0], W[1:], r"overlap at element \[1, 0\], in 'a.safetensors', 'b.safetensors'"),
        ([0, 0], W[:2], "overlap"),
        ([2, 0], W[2:].astype("int32"), "differ in dtype"),
        ([2], W[2:], "offsets in 'b.safetensors'"),
        ([2], W[2], "differ in number of axes"),
        ([-2, 0], W[2:], "b.safetensors.*saved_offsets"),
        ([2**62, 2**62], W[2:], "impossibly large"),
    ],
)
def test_refuses_pieces_that_do_not_fit(tmp_path, offsets, array, message):
    write_pieces(tmp_path / "a.safetensors", w=([0, 0], W[:2]))
    write_pieces(tmp_path / "b.safetensors", w=(offsets, array))
    with pytest.raises(pthrs.CorruptCheckpointError, match=message):
        pthrs.load(tmp_path)


def test_a_stale_file_does_not_replace_values(tmp_path):
    write_pieces(tmp_path / "shard-00001-model.safetensors", w=([0, 0], W))
    safetensors.numpy.save_file({"w": -W}, tmp_path / "old.safetensors")
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"overlap.*old\.safetensors"):
        pthrs.load(tmp_path)


def test_notices_the_absences_that_names_show(tmp_path):
    write_pieces(tmp_path / "shard-00002-model.safetensors", w=([0, 0], W))
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"rank 0 is missing.*shard-00001"):
        pthrs.load(tmp_path)
    (tmp_path / "shard-00002-model.safetensors").rename(tmp_path / "m-00001-of-00002.safetensors")
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"00002-of-00002.* is missing"):
        pthrs.load(tmp_path)


def test_some_rank_must_have_a_file_of_each_number(tmp_path):
    write_pieces(tmp_path / "shard-00001-model-00001-of-00002.safetensors", w=([0, 0], W))
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"00002-of-00002.* is missing"):
        pthrs.load(tmp_path)
    write_pieces(tmp_path / "shard-00002-model-00002-of-00002.safetensors", v=([0, 0], W))
    assert list(pthrs.load(tmp_path)) == ["w", "v"]


def test_an_index_does_not_pass_off_a_piece_as_the_tensor(tmp_path):
    write_pieces(tmp_path / "part.safetensors", w=([2, 0], W[2:]))
    with pytest.raises(pthrs.CorruptCheckpointError, match="only one piece"):
        pthrs.load(folders.write_index(tmp_path, {"w": "part.safetensors"}))


def test_a_rank_that_shares_no_tensor_with_the_others_is_missed(tmp_path):
    for rank in (0, 2):
        write_pieces(tmp_path / f"shard-{rank + 1:05}-m.safetensors", **{f"w{rank}": ([0, 0], W)})
    with pytest.raises(pthrs.CorruptCheckpointError, match="rank 1 is missing"):
        pthrs.open(tmp_path)


def test_scalars_and_empty_tensors_are_whole(tmp_path):
    step = np.array(3)
    safetensors.numpy.save_file({"step": step}, tmp_path / "a.safetensors")
    write_pieces(tmp_path / "b.safetensors", w=([0, 0], W), none=([0, 0], W[:0]))
    write_pieces(tmp_path / "c.safetensors", w=([6, 0], W[6:]))
    assert_same(dict(sorted(pthrs.load(tmp_path).items())), {"none": W[:0], "step": step, "w": W})
