import napari_binatex as bt


def test_stencil_offsets_match_reference():
    assert [len(bt.MC(0, r).make_stencils((1, 1))[1]) for r in range(1, 9)] == [
        8,
        12,
        16,
        32,
        28,
        40,
        40,
        48,
    ]
    assert {offset[1:] for offset in bt.MR(5).make_stencils((1, 1))[2]} == {
        (0, 0),
        (-1, 1),
        (-1, 2),
        (-2, 3),
        (-3, 4),
    }
