import numpy as np
import pandas as pd
import pytest

import napari_binatex as bt

WELLS = pd.DataFrame(
    {
        "well": ["Well 1", "007", "=A, B"],
        "x": [1000.5, 1020.25, 990.0],
        "y": [2000, 2010, -5],
        "Na": [0.5, np.nan, 2.0],
    }
)


@pytest.fixture
def read_points_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "wells.txt").write_bytes(text.encode())
        return bt.read_points(tmp_path / "wells.txt", **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        WELLS.to_csv(index=False),
        WELLS.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        WELLS.to_csv(index=False, sep="\t", quoting=1),
        WELLS.to_csv(index=False, sep=" ", na_rep="NA"),
        "\ufeffSurvey of 2024,,,\n\n" + WELLS.to_csv(index=False).replace("\n", "\n,,,\n"),
        WELLS.to_csv(index=False).replace("Na\n", "Na\n,m,m,ppm\n"),
        "Survey\n4\nwell\nx\ny\nNa\n"
        + WELLS.to_csv(index=False, header=False, sep=" ", na_rep=-999),
    ],
)
def test_dialects_give_same_table(read_points_text, text):
    pd.testing.assert_frame_equal(read_points_text(text), WELLS)


def test_unnamed_columns_and_sparse_rows_are_parsed(read_points_text):
    assert read_points_text("1 2 3\n4 5 6\n").to_dict("list") == {
        "column 1": [1, 4],
        "column 2": [2, 5],
        "column 3": [3, 6],
    }
    assert read_points_text("# x y\n1,5 2,5\n4,25 5\n").to_dict("list") == {
        "x": [1.5, 4.25],
        "y": [2.5, 5],
    }
    assert read_points_text("id,a,b\nW1,,\nW2,3,4\nW3,5,6\n")["id"].tolist() == ["W1", "W2", "W3"]
    assert list(read_points_text("x,y,2019,2020\n1,2,3,4\n5,6,7,8\n")) == ["x", "y", "2019", "2020"]


def test_missing_codes_do_not_apply_to_coordinates(read_points_text):
    text = "2\n3\nX\nY\nv\n-99 4 -99\n5 6\n-1\n"
    assert read_points_text(text).fillna(7).to_numpy().tolist() == [[-99, 4, 7], [5, 6, -1]]
    assert read_points_text(text, missing=-1)["v"].fillna(7).tolist() == [-99, 7]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "empty"),
        ("Dear reader\n", "no two columns"),
        ("2 1 1\n1\nv\n0\n1\n", "read_grid"),
        ("x,y,v\n1,2,3\n4,5\n7,8,9\n", "line 3 has 2"),
        ("x,y,v\n1,2,3\n4,5,6,5\n7,8,9\n", "line 3 has 4"),
        ("T\n3\nx\ny\nv\n1 2 3\n4 5\n7 8 9\n", "line 7 has 2"),
        ("x;y\n0,5;2.000\n7;8\n", "line 2 has '2.000'"),
        ("x,y,v\n1,2,3\n4,(5),6\n7,8,9\n", "line 3 has '.5.'"),
        ("id,x,y\na,1,2\nb,4,5\nTotal,5,7\n", "line 4 is 'Total'"),
        ('x,y\n"1,234",5.5\n7,8\n', "line 2 has '1,234'"),
    ],
)
def test_error_names_file_and_cause(read_points_text, text, message_pattern):
    with pytest.raises(ValueError, match=rf"wells\.txt: .*{message_pattern}"):
        read_points_text(text)


def test_unicode_variants_are_normalized(tmp_path):
    text = "X;Y;facies\n1\xa0010,5;2\u202f010;gr\xe8s\n30;40;gre\u0300s\n"
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert bt.read_points(tmp_path / "a.csv").to_numpy().tolist() == [
        [1010.5, 2010, "grès"],
        [30, 40, "grès"],
    ]


@pytest.mark.parametrize("header", ["well x y k\n", "Wells\n4\nwell\nx\ny\nk\n"])
def test_fortran_d_exponents_are_parsed_but_names_stay_text(read_points_text, header):
    table = read_points_text(header + "12D3 1.5D+02 2D+1 2.5d-01\n101 2.D2 30 1D2\n")
    assert table.to_dict("list") == {
        "well": ["12D3", "101"],
        "x": [150, 200],
        "y": [20, 30],
        "k": [0.25, 100],
    }


@pytest.mark.parametrize(
    ("name", "encoding"), [("grès", "cp1252"), ("砂岩", "shift_jis"), ("sand", "utf-16")]
)
def test_other_encodings_raise_with_remedy(tmp_path, name, encoding):
    (tmp_path / "wells.csv").write_bytes(f"X,Y,facies\r\n1,2,{name}\r\n".encode(encoding))
    with pytest.raises(ValueError, match=r"wells\.csv: its encoding is not UTF-8.*CSV UTF-8"):
        bt.read_points(tmp_path / "wells.csv")
