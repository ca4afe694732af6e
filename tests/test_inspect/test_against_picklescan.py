"""`check` beside picklescan, on the same files. With `-s`, it prints the manual's figures."""

from collections import Counter

import pytest

from pthrs import check
from pthrs._inspect.check.verdicts import verdict
from support import uploads

GROUPS = {
    "hostile": uploads.SYSTEM | {name: data for name, (_, data) in uploads.OTHERS.items()},
    "opaque": uploads.OPAQUE,
    "ordinary": uploads.ORDINARY,
}

#: Why picklescan passes a file that `check` does not, or the reverse.
DIFFERENCES = {
    "it opens no TAR": """torch_tar.pth bundle.tar odd_kind.tar cut_short.tar second_of_two.tar
        storages_only.pth link_out.tar absolute_link.tar""",
    "it unpacks no compressed file": """bundle.tar.gz model.pkl.gz bad_crc.pkl.gz two_members.pkl.gz
        model.pkl.bz2 model.pkl.xz zlib.joblib lzma.joblib layers.xz model.pkl.zst
        skippable_frame.dat old_lz4.dat no_signature.pkl.br raw_deflate.zlib noise_after.gz""",
    "it opens no ZIP in a ZIP": "bundle.zip zip_in_zip.zip",
    "it reads one save, or one entry of a name": """duplicate.pth first_of_two_zips.pth
        pickle_after_zip.pth second_legacy.pth pickle_after_legacy.pth second_array.npy""",
    "it reads only a ZIP's listed files": """unlisted_member.zip unlisted_record.pth
        folder_with_data.zip""",
    "it ignores what follows a file's end": """after_tensors.safetensors after_empty_zip.npz
        padded.safetensors noise_after.pkl noise_after.npy""",
    "it looks into no bytes": """in_bytes.pkl in_text.pkl in_bytes.pth in_long_line.pkl
        in_long_pickle.pkl""",
    "it passes what it cannot parse or see": "hexadecimal.pkl nul_in_number.pkl pointer.bin",
    "it ignores frames": "misframed.pkl",
    "it only suspects a name that leads through another module": "dotted.pkl",
    "it takes tensors or text for pickles": """tensor_of_a_pickle.pth vocab.txt labels.txt
        requirements.txt scores.csv .gitignore classes.txt foods.names""",
    "it fails on an empty file": "empty",
}


@pytest.fixture(scope="module")
def scanner(external):
    return external.module("picklescan.scanner")


def theirs(scanner, path, strict):
    try:
        result = scanner.scan_file_path(str(path), strict=strict)
    except Exception:
        return "fails"
    return "flags" if result.issues_count else "fails" if result.scan_err else "passes"


def ours(path):
    # Beside another source, as in a folder, a file need not be a checkpoint.
    result, _ = check(path, b"").results
    return "flags" if result.refused else "fails" if result.problems else "passes"


def test_every_difference_is_explained(scanner, tmp_path):
    differing = set()
    for group, files in GROUPS.items():
        (tmp_path / group).mkdir()
        outcomes = {}
        for name, data in files.items():
            (path := tmp_path / group / name).write_bytes(data)
            outcomes[name] = ours(path), theirs(scanner, path, False), theirs(scanner, path, True)
        differing |= {n for n, (a, b, _) in outcomes.items() if (a == "passes") != (b == "passes")}
        tools = "pthrs", "picklescan", "picklescan --strict"
        for tool, column in zip(tools, zip(*outcomes.values(), strict=True), strict=True):
            print(group, len(files), tool, dict(Counter(column)))
        assert all((row[0] == "passes") == (group == "ordinary") for row in outcomes.values())
    assert differing == set(" ".join(DIFFERENCES.values()).split())


def test_what_picklescan_calls_dangerous_is_dangerous(scanner):
    names = [
        f"{module}.{name}"
        for module, listed in scanner._unsafe_globals.items()
        for name in ([listed] if isinstance(listed, str) else listed)
    ]
    assert len(names) > 50
    # Models often hold a partial, which calls only what the pickle names anyway.
    others = {name for name in names if verdict(name) != "dangerous"}
    assert others == {"functools.partial"}
