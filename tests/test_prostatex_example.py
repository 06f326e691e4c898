import numpy as np
from prostatex import convert
from support import write_dicom

CENTRE = np.array([3.0, -4.0, 7.0])


def test_series_on_different_grids_are_aligned_on_the_finding(tmp_path):
    """Every series shows the same ramp in world coordinates, on a tilted grid of its own."""
    tilt = np.array([[1, 0, 0], [0, 0.96, -0.28], [0, 0.28, 0.96]])  # rows: along a row, along a column, the normal
    rows = ["ProxID,pos,ijk,DCMSerDescr,DCMSerNum"]
    for number, (name, spacing, ijk) in enumerate(
        [("t2_tse_tra", 0.5, (40, 36, 2)), ("x_ADC", 2, (9, 11, 1)), ("xCALC_BVAL", 1.5, (14, 12, 3))]
    ):
        origin = CENTRE - (np.array(ijk) * (spacing, spacing, 3)) @ tilt
        for k in range(5):
            j, i = np.mgrid[:80, :90]
            world = origin + np.dstack([i * spacing, j * spacing, np.full(i.shape, 3 * k)]) @ tilt
            ramp = 3000 + (world - CENTRE) @ (20 * tilt[0] + 8 * tilt[1] + 50 * tilt[2])
            geometry = {
                "ImageOrientationPatient": tilt[:2].ravel().tolist(),
                "ImagePositionPatient": (origin + 3 * k * tilt[2]).round(4).tolist(),
                "PixelSpacing": [spacing, spacing],
            }
            write_dicom(
                tmp_path / f"{number}/{7 * k % 5}.dcm",
                ramp.round().astype(np.uint16),
                bits=16,
                PatientID="P1",
                SeriesNumber=number,
                **geometry,
            )
        rows.append(f"P1,3 -4 7,{' '.join(map(str, ijk))},{name},{number}")
    (tmp_path / "ProstateX-Images-Train.csv").write_text("\n".join(rows))
    (tmp_path / "ProstateX-Findings-Train.csv").write_text("ProxID,fid,pos,ClinSig\nP1,1,3 -4 7,TRUE\nP2,1,0 0 0,FALSE")

    arrays, errors = convert(tmp_path, tmp_path)
    millimetres = (np.arange(50) - 24.5) / 2
    expected = 3000 + 20 * millimetres + 8 * millimetres[:, None]
    np.testing.assert_allclose(arrays["images"][0], np.dstack([expected] * 3), atol=1)
    assert (arrays["labels"].tolist(), arrays["groups"].tolist()) == (["significant"], ["P1"]) and max(errors) < 0.01
