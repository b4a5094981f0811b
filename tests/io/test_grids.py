import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import napari_binatex as bt
from napari_binatex.io.grids.grid_reader import has_grid_header
from napari_binatex.io.grids.grid_writer import write_grid

MATRIX = [[0, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]]
CELLS = "0\n0\n0\n1\n1\n1\n0\n0\n0\n1\n1\n0\n"
ESRI = (
    "ncols 4\nnrows 3\nxllcorner 10\nyllcorner 20\ncellsize 2\n"
    "NODATA_value -9\n0 1 1 0\n1 1 0 0\n0 0 0 1\n"
)


@pytest.fixture(scope="module")
def read_grid_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "sample.txt"

    def read_text(text, **options):
        path.write_bytes(text.encode())
        return bt.read_grid(path, **options)

    return read_text


def get_single_variable(grid):
    (values,) = grid.variables.values()
    return values


@pytest.mark.parametrize(
    "text",
    [
        "4 3 1\n1\nfacies\n" + CELLS,
        "ti_2x6 (4X3X1)\n1\nv\n" + CELLS,
        "4 3 1 0 0 0 5 5 5\n1\nv\n" + CELLS,
        "Channels 4x3 cells of 10x10 m\n1\nv\n" + CELLS,
        "=== 2024 ===\n0 1 1 0\n1 1 0 0\n0 0 0 1\n",
        "0110\n1100\n0001\n",
        pd.DataFrame(MATRIX, [300, 200, 100], [2.5, 5, 7.5, 10]).to_csv(),
        "rock (4x3x1)\n1\nrock type\n" + CELLS,
        "A title\n1 4 3 1\nfacies\n" + CELLS.replace("\n", " "),
        "\ufeffA title\r\n4 3 1\r\n\r\n1\r\nv\r\n" + CELLS.replace("\n", ",0\r\n"),
        "4;3;1\n1;;\nv;;\n" + CELLS.replace("\n", ";;\n"),
        "# NX 4\n# NY 3\n# SORTING +X+Y+Z\nv\n" + CELLS,
        ESRI.upper().replace(" ", "\t").replace("\n", "\t\r\n\r\n"),
        ESRI.replace(" ", ";"),
        ESRI.replace(" ", ","),
        pd.DataFrame(MATRIX).to_csv(),
        pd.DataFrame(MATRIX, list("pqr"), list("abcd")).astype(bool).to_csv(quoting=1),
        pd.DataFrame(MATRIX, columns=list("abcd")).to_csv(),
    ],
)
def test_dialects_give_same_north_up_array(read_grid_text, text):
    assert get_single_variable(read_grid_text(text)).tolist() == MATRIX


@given(
    delimiter=st.sampled_from([",", ";", "\t", " ", ", ", "  "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    number_format=st.sampled_from(["{}", "{}.0", "{:.3e}", '"{}"', "{},00"]),
    bom=st.sampled_from(["", "\ufeff"]),
    flags=st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_spreadsheet_formatting_does_not_change_matrix(
    read_grid_text, delimiter, newline, number_format, bom, flags
):
    has_title, has_header, has_empty_rows, has_trailing_delimiter = flags
    if "," in delimiter and number_format in ("{},00", '"{}"'):
        number_format = "{}"
    lines = [
        delimiter.join(map(number_format.format, row)) + delimiter * has_trailing_delimiter
        for row in MATRIX
    ]
    lines = ["Sample 7, slice 2"] * has_title + [delimiter.join("abcd")] * has_header + lines
    assert (
        get_single_variable(
            read_grid_text(
                bom + (newline + (delimiter * 3 + newline) * has_empty_rows).join(lines) + newline
            )
        ).tolist()
        == MATRIX
    )


@given(st.text("01 ,;.\n\t-e#xncolsrw", max_size=60))
def test_invalid_cells_raise_descriptive_error(read_grid_text, text):
    with pytest.raises(ValueError, match=r"sample\.txt: .*(cut short|where a number)"):
        read_grid_text("40 30 1\n1\nv\n0\n" + text)


@given(st.integers(len("ncols 4"), len(ESRI) - 2))
def test_truncated_grid_raises(read_grid_text, length):
    with pytest.raises(ValueError, match=r"sample\.txt"):
        read_grid_text(ESRI[:length])


def test_origin_cell_size_and_missing_cells_are_parsed(read_grid_text):
    grid = read_grid_text(ESRI.replace("llcorner", "llcenter").replace("0 0 0 1", "0 -9 0 1"))
    assert (grid.origin, grid.cell_size) == ((9, 19, 0), (2, 2, 1))
    assert get_single_variable(grid)[2].tolist() == [0, None, 0, 1]
    grid = read_grid_text("2 1 1 5 6 7 10 20 30\n2\na\nb\n0.5 -9966699\n2 3\n")
    assert (grid.origin, grid.cell_size) == ((10, 20, 30), (5, 6, 7))
    assert {name: values.tolist() for name, values in grid.variables.items()} == {
        "a": [[0.5, 2]],
        "b": [[None, 3]],
    }
    assert get_single_variable(read_grid_text("1;;0\n0;1;\n1;NaN;1\n")).tolist() == [
        [1, None, 0],
        [0, 1, None],
        [1, None, 1],
    ]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "empty"),
        ("4 3 1\n1\nv\n" + CELLS[2:], "cut short.*12.*11"),
        ("4 3 1\n1\nv\n1\n" + CELLS, "too many"),
        ("4 3 1\n1\nv\n0\nx\n" + CELLS[4:], "line 5 has 'x'"),
        ("A title\n1\nv\n" + CELLS, "no shape"),
        (ESRI.replace("nrows 3\n", ""), "lacks nrows"),
        (ESRI.replace("cellsize 2", "cellsize 0"), "positive"),
        ("0,1,1\n1,0,1\n1,0\n", "line 3 has 2 values"),
        ("7\t1,500\n20\t3\n", "line 1 has '1,500'.*thousands"),
        (",,\n0,1,1\n1,0,1\n", "line 1 is an empty row"),
        ("0,1,O,1\n1,0,1,1\n", "line 1 has 'O'"),
        ("1,0,1\n1,1,1\nThe end\n", "line 3"),
        ("X,Y,facies\n3,4,1\n8,2,0\n", "points"),
        ("0,1,2\n5,3,4\n9,9,2\n", "data or labels"),
        ("0\0,\0001\0", "UTF-8"),
        ("100000 100000 100\n1\nv\n0\n", "limit"),
        (ESRI.replace("ncols 4", "ncols 4000000000"), "limit"),
    ],
)
def test_error_names_file_and_cause(read_grid_text, text, message_pattern):
    with pytest.raises(ValueError, match=rf"sample\.txt: .*{message_pattern}"):
        read_grid_text(text)


def test_round_trip_preserves_georeference(tmp_path):
    for name in ("a.asc", "a.gslib"):
        bt.write_binary(
            tmp_path / name, MATRIX, origin=(361015.59563119, -7.5), cell_size=(0.1, 30)
        )
        grid = bt.read_grid(tmp_path / name)
        assert (grid.origin, grid.cell_size) == ((361015.59563119, -7.5, 0), (0.1, 30, 1))
    assert_array_equal(np.loadtxt(tmp_path / "a.gslib", skiprows=3), np.array(CELLS.split(), int))


@pytest.mark.parametrize(
    ("text", "columns"),
    [("a,b,c\n5,2,\n3,7,\n", 3), ("a,b,\n5,2,\n3,7,\n", 2), ("A title,,\n5,2,\n3,7,\n", 2)],
)
def test_empty_last_column_is_kept_only_if_named(tmp_path, text, columns):
    (tmp_path / "a.csv").write_text(text)
    values = bt.read_grid(tmp_path / "a.csv").variables["a"]
    assert values.tolist() == [[5, 2, None][:columns], [3, 7, None][:columns]]


@pytest.mark.parametrize("token", ["2.5", "1e3", "-7", "+7", "1" + "0" * 20, "9007199254740993"])
def test_any_number_format_may_follow_integers(tmp_path, token):
    (tmp_path / "a.gslib").write_text(f"3 1 1\n1\nv\n4\n-999\n{token}\n")
    assert bt.read_grid(tmp_path / "a.gslib").variables["v"].tolist() == [[4, None, float(token)]]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("-,-,-,1\n0,1,1,0\n1,0,0,1\n", "line 1 has '-'"),
        ("#DIV/0!,#DIV/0!,0,1\n0,1,1,0\n1,0,0,1\n", "line 1 has '#DIV/0!'"),
        ("0,1,1,0\n1,0,0,1\nMean,0.5,0.5,0.5\n", "line 3 has 'Mean'"),
        (ESRI.replace("0 0 0 1", "0 0 0 -"), "line 9 has '-'"),
        ("Easting,Northing,facies\n0,0,1\n1,0,0\n", "scattered points"),
    ],
)
def test_malformed_matrix_raises_instead_of_dropping_rows(read_grid_text, text, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        read_grid_text(text)


def test_alternative_esri_keys_are_parsed(read_grid_text):
    text = ESRI.replace("corner", "centre").replace("_value -9", " -3.4028234663852886e+38")
    grid = read_grid_text(text.replace("0 0 0 1", "0 0 -3.4028235e+38 1"))
    assert (grid.origin, get_single_variable(grid)[2].tolist()) == ((9, 19, 0), [0, 0, None, 1])


def test_gslib_2d_realisations_are_stacked(read_grid_text):
    grid = read_grid_text("SISIM\n1 4 3 1 0.5 0.5 0.5 1 1 1 2\nv\n" + 2 * CELLS)
    assert get_single_variable(grid).tolist() == [MATRIX, MATRIX]


def format_gslib(title, *columns, names="v"):
    rows = (" ".join(map(str, row)) for row in zip(*columns, strict=True))
    return "\n".join([title, str(len(names)), *names, *rows, ""])


@pytest.mark.parametrize(("size", "section"), [("4 1 3", "xz"), ("1 4 3", "yz")])
def test_round_trip_preserves_vertical_section(read_grid_text, tmp_path, size, section):
    text = format_gslib(size, CELLS.split(), names=["foreground"])
    grid = read_grid_text(text)
    assert (get_single_variable(grid).tolist(), grid.section) == (MATRIX, section)
    bt.write_binary(tmp_path / "a.gslib", get_single_variable(grid), section=section)
    assert (tmp_path / "a.gslib").read_text() == text


@pytest.mark.parametrize("shape", [(3, 1, 8), (3, 8, 1), (2, 2, 1, 6), (2, 2, 3, 2)])
def test_round_trip_preserves_singleton_axes_and_realisations(tmp_path, shape):
    stack = np.reshape([MATRIX, MATRIX[::-1]], shape)
    bt.write_binary(tmp_path / "a.gslib", stack, channel_axis="none")
    assert_array_equal(bt.read_binary(tmp_path / "a.gslib"), stack)


def test_shape_argument_and_3d_realisations(read_grid_text):
    expected = np.arange(48).reshape(2, 2, 3, 4)[:, :, ::-1]
    text_with_count = format_gslib("SGSIM", range(48)).replace(
        "\n1\nv", "\n1 4 3 2 0.5 0.5 0.5 1 1 1 2\nv"
    )
    assert_array_equal(get_single_variable(read_grid_text(text_with_count)), expected)
    for shape in ((2, 3, 4), (2, 2, 3, 4)):
        assert_array_equal(
            get_single_variable(read_grid_text(format_gslib("SGSIM", range(48)), shape=shape)),
            expected,
        )
    assert (
        get_single_variable(
            read_grid_text(format_gslib("A title", CELLS.split()), shape=(3, 4))
        ).tolist()
        == MATRIX
    )
    assert (
        get_single_variable(read_grid_text("0 1 1 0 1 1 0 0 0 0 0 1", shape=(3, 4))).tolist()
        == MATRIX
    )
    with pytest.raises(ValueError, match=r"2 realisations, pass shape=\(2, 3, 4\)"):
        read_grid_text(format_gslib("4 3 2", range(48)))
    with pytest.raises(ValueError, match=r"shape=\(5, 5\) promises 25, and it holds 48"):
        read_grid_text(format_gslib("SGSIM", range(48)), shape=(5, 5))


@pytest.mark.parametrize(
    ("cells", "missing", "expected"),
    [
        ("0 1 -99 -999", None, [0, 0, 1, 1]),
        ("0 1e30 -1e30 -1e21", None, [0, 1, 1, 1]),
        ("0 900 -99 5", None, [0, 0, 1, 0]),
        ("-997 -998 -999 -1000", None, [0, 0, 0, 0]),
        ("-97 -98 -99 -9999", None, [0, 0, 0, 1]),
        ("-2000 -1500 -999 -1800", None, [0, 0, 1, 0]),
        ("2e22 3e22 5e22 7e23", None, [0, 0, 0, 0]),
        ("0 -1 -999 1", -1, [0, 1, 0, 0]),
        ("0 -1 -999 1", (), [0, 0, 0, 0]),
        ("-997 -998 -999 -1000", [-999, -997], [1, 0, 1, 0]),
    ],
)
def test_missing_code_is_masked_only_outside_data_range(read_grid_text, cells, missing, expected):
    values = get_single_variable(
        read_grid_text(format_gslib("4 1 1", cells.split()), missing=missing)
    )
    assert np.ma.getmaskarray(values).tolist() == [expected]


@pytest.mark.parametrize(
    ("origin", "size"),
    [
        ((1000, 2000, 0), (10, 10, 1)),
        ((1000, 2000, 50), (10, 20, 1)),
        ((0.5, 0.5, 0.5), (1, 1, 1)),
        ((30, 40, 5), (10, 10, 2)),
        ((500, 500, -20), (25, 25, 2)),
    ],
)
def test_title_accepts_origin_and_cell_size_in_either_order(read_grid_text, origin, size):
    for numbers in (origin + size, size + origin):
        grid = read_grid_text(format_gslib(" ".join(map(str, (4, 3, 1, *numbers))), CELLS.split()))
        assert (grid.origin, grid.cell_size) == (origin, size)


def test_ambiguous_title_raises_and_is_never_written(read_grid_text, tmp_path):
    with pytest.raises(ValueError, match="first=origin"):
        read_grid_text(format_gslib("4 3 1 10 10 1 2 2 1", CELLS.split()))
    assert read_grid_text(
        format_gslib("4 3 1 10 10 1 2 2 1 first=origin", CELLS.split())
    ).origin == (10, 10, 1)
    bt.write_binary(tmp_path / "a.gslib", MATRIX, origin=(2, 2, 1), cell_size=(500, 500, 1))
    assert bt.read_grid(tmp_path / "a.gslib").origin == (2, 2, 1)


@pytest.mark.parametrize(("axis", "options"), [(0, {"index": False}), (1, {"header": False})])
def test_index_is_dropped_only_if_unambiguous(read_grid_text, gravel, axis, options):
    bits = gravel[:20, :30] * 1
    assert_array_equal(
        get_single_variable(read_grid_text(pd.DataFrame(bits).to_csv(**options))), bits
    )
    distances = np.hypot(*np.mgrid[:20, :30]).round(1)
    for values in (np.array(MATRIX), distances):
        text = pd.DataFrame(values).to_csv(**options)
        with pytest.raises(ValueError, match=r"first (row|column) counts 0, 1, 2.*shape="):
            read_grid_text(text)
        assert_array_equal(get_single_variable(read_grid_text(text, shape=values.shape)), values)
        with_index = np.insert(values, 0, np.arange(values.shape[1 - axis]), axis)
        assert_array_equal(
            get_single_variable(read_grid_text(text, shape=with_index.shape)), with_index
        )


def test_row_of_empty_cells_is_not_dropped(read_grid_text):
    assert get_single_variable(read_grid_text(",,\n0,,1\n,,\n1,1,0\n")).mask.sum(1).tolist() == [
        3,
        1,
        3,
        0,
    ]
    with pytest.raises(ValueError, match="line 2 is an empty row"):
        read_grid_text("0,0,1\n,,\n1,1,0\n1,0,0\n")
    assert get_single_variable(read_grid_text("0,0,1\n,,\n1,1,0\n1,0,0\n", shape=(4, 3)))[
        1
    ].mask.all()
    assert get_single_variable(read_grid_text("0,1,\n1,1,\n", shape=(2, 3))).tolist() == [
        [0, 1, None],
        [1, 1, None],
    ]


@pytest.mark.parametrize("names", [["Xlocation", "Ylocation", "Au"], ["a", "b", "Na"]])
def test_point_file_raises_for_any_column_names(read_grid_text, names):
    with pytest.raises(ValueError, match=r"points.*read_points"):
        read_grid_text(format_gslib("Wells", [1, 5], [7, 2], [0, 1], names=names))


@pytest.mark.parametrize(
    "text",
    [
        "2 2 1\n1\nv\n-3.0D+00\n4.0D+00\n1.5D+02\n2.5D-01\n",
        "2 2 1\n1\nv\n-3 4d0 1.5d2 .25D0\n",
        "2 2 1\n1\nv\n-3.D0,4D0\n15D+1,0.25D+000\n",
        "2 2 1\n1\nv\n-3,0D+00\n4,0D+00\n1,5D+02\n2,5D-01\n",
        "ncols 2\nnrows 2\n1.5D+02 2.5D-01\n-3.0D+00 4.0D+00\n",
        "  0.150D+03  0.250D+00\n -0.300D+01  0.400D+01\n",
        "a,b\n1.5D+02,2.5d-01\n-3,4\n",
        "1,5D+02;2,5D-01\n-3;4\n",
    ],
)
def test_fortran_d_exponents_are_parsed(read_grid_text, text):
    assert get_single_variable(read_grid_text(text)).tolist() == [[150, 0.25], [-3, 4]]


def test_fortran_d_exponents_in_header_and_missing_codes(read_grid_text):
    grid = read_grid_text("3D model\n1 3 1 1 1.D1 2.D1 .5D0 2.D0 4.D0 1.D0\nv\n1 -1.D21 -9.99D2\n")
    assert (grid.origin, grid.cell_size) == ((9, 18, 0), (2, 4, 1))
    assert get_single_variable(grid).tolist() == [[1, None, None]]


@pytest.mark.parametrize(
    ("text", "encoding", "message_pattern"),
    [
        ("4 3 1\r\n1\r\nporosité\r\n" + CELLS, "cp1252", "line 3 has the byte 0xe9"),
        ("0,1\r1,0\rµ,1\r", "mac_roman", "line 3 has the byte 0xb5"),
        (ESRI, "utf-16", "line 1 has the byte 0xf"),
        (ESRI, "utf-16-le", "NUL bytes"),
    ],
)
def test_other_encodings_raise_with_remedy(tmp_path, text, encoding, message_pattern):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=rf"a\.txt: .*{message_pattern}.*Save .* UTF-8 encoding"):
        bt.read_grid(tmp_path / "a.txt")


def test_header_is_recognized_in_other_encoding(tmp_path):
    """napari's reader must accept such a file, or the user never sees the encoding error."""
    (tmp_path / "a.dat").write_bytes(("4 3 1\n1\nporosité\n" + CELLS).encode("cp1252"))
    assert has_grid_header(tmp_path / "a.dat")


def test_write_grid_replaces_edited_file_only_with_overwrite(tmp_path):
    path = tmp_path / "a.csv"
    grid = bt.Grid({"v": np.array([[5, 2], [3, 7]])})
    write_grid(path, grid)
    path.write_text("edited")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_grid(path, grid)
    assert path.read_text() == "edited"
    write_grid(path, grid, overwrite=True)
    assert path.read_text() == "5,2\n3,7\n"


@pytest.mark.parametrize(
    ("text", "nodata"),
    [
        (ESRI.replace("0 0 0 1", "0 -9 0 1"), -9),
        ("ncols 2\nnrows 1\nnodata -3.4028235e+38\n-3.4028235e+38 1\n", -3.4028235e38),
        ("3 1 1 missing=0\n1\nv\n1 0 2\n", 0),
        ("3 1 1 missing=-99.5\n1\nv\n1 -99.5 2\n", -99.5),
        ("3 1 1\n1\nv\n1 -99 2\n", -99),
        ("3 1 1\n1\nv\n1.5 1e21 2\n", 1e21),
    ],
)
@pytest.mark.parametrize("name", ["a.asc", "a.gslib"])
def test_round_trip_preserves_nodata(read_grid_text, tmp_path, text, nodata, name):
    grid = read_grid_text(text)
    write_grid(tmp_path / name, grid)
    reloaded = bt.read_grid(tmp_path / name)
    assert grid.nodata == reloaded.nodata == nodata
    assert get_single_variable(reloaded).tolist() == get_single_variable(grid).tolist()


@pytest.mark.parametrize(
    ("name", "nodata", "expected"),
    [
        ("a.asc", 5, -9999),
        ("a.gslib", 5, -999),
        ("a.asc", np.nan, -9999),
        ("a.sgems", -1, -9966699),
    ],
)
def test_unusable_nodata_is_replaced_by_format_default(tmp_path, name, nodata, expected):
    write_grid(tmp_path / name, bt.Grid({"v": np.array([[5, np.nan]])}, nodata=nodata))
    grid = bt.read_grid(tmp_path / name)
    assert (get_single_variable(grid).tolist(), grid.nodata) == ([[5, None]], expected)
