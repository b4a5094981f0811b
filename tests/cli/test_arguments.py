"""Commands that are formatted from options parse back to them."""

import shlex

import pytest

import napari_binatex as bt
from napari_binatex.cli import arguments, main


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("measure", {"relations": [bt.GLCM(2), bt.MC(1, 3)], "value_range": [(-1e-5, 9.0)]}),
        ("measure", {"labels": False, "recursive": False, "split_masks": False, "pattern": "-*"}),
        ("segment", {"model": "a b.binatex", "split": 2, "part_touching": False}),
        ("inpaint", {"hole": "it's.png", "rng": 3, "overwrite": True}),
        ("synthesize", {"shape": [20, 30], "shares": {1: 0.3}, "seamless": True}),
    ],
)
@pytest.mark.skipif(arguments.os.name == "nt", reason="splits as a POSIX shell does")
def test_command_parses_to_its_options(job, options):
    line = arguments.format_command(job, ["input"], options | {"output": "out"})
    parsed = vars(main._create_parser().parse_args(shlex.split(line)[1:]))
    assert {name: parsed[name] for name in options} == options


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        (r"C:\data\a.tif", r"C:\data\a.tif"),
        ("R&D^2.tif", '"R&D^2.tif"'),
        ("C:\\my data\\", '"C:\\my data\\\\"'),
        ("%TEMP%.tif", '""^%"TEMP"^%".tif"'),
        ("", '""'),
    ],
)
def test_windows_quoting_protects_shell_characters(token, expected):
    assert arguments._quote_for_cmd(token) == expected
