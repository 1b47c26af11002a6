from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepost.metadata.filename_parser import parse_filename
from eyepost.metadata.photo_metadata import normalize_patient_id

NO_ID, UNUSABLE = "<no id>", "<unusable>"
EIDON_NAME = "Demo-Ben-B0714-2027-01-07T10_30_00Z-eidon_00001-right-0-visible-2027-01-07T10_31_00Z-image.jpg"


def get_patient_and_eye(name, pattern=None):
    metadata = parse_filename(name, pattern)
    return metadata.id_claim.patient_id or (UNUSABLE if metadata.id_claim.is_unusable else NO_ID), metadata.eye


@pytest.mark.parametrize(
    ("name", "patient", "eye"),
    [
        ("007_R.jpg", "007", "right"),
        ("ID_left.jpeg", "ID", "left"),
        ("ID_OS_2.JPG", "ID", "left"),
        ("HOSP12_OD", "HOSP12", "right"),
        ("ROD7_l.png", "ROD7", "left"),
        ("L-204_R.jpg", "L-204", "right"),
        ("AB-12-os.tif", "AB-12", "left"),
        ("P 9 right.jpg", "P 9", "right"),
        ("day/2/88_R (1).jpg", "88", "right"),
        ("12345678_R.jpg", "12345678", "right"),
        ("01012000_R.jpg", "01012000", "right"),
        ("19850312-1234_R.jpg", "19850312-1234", "right"),
        ("SN1234_R.jpg", "SN1234", "right"),
        ("A1_20270102_093015_Color_R_001.jpg", "A1", "right"),
        ("20270102_A1_L_003.JPG", "A1", "left"),
        ("A1_2027-01-02_OD.jpg", "A1", "right"),
        ("A1_2027-01-02T09_30_15Z_OD.jpg", "A1", "right"),
        ("A1-2027-01-02T09-30-15-OD.jpg", "A1", "right"),
        ("A1_02.01.2027_09.30_OD.jpg", "A1", "right"),
        ("A1_270102_093015_OD.jpg", "A1", "right"),
        ("0712_DEMO_ANA_07012027_101500_Color_R_001.jpg", "0712_DEMO_ANA", "right"),
        ("0712_DEMO_ANA_07012027_101610_OCTReport_L_001.jpg", "0712_DEMO_ANA", "left"),
        ("Peña_OI.jpg", "Peña", "left"),
        ("A1_R_L.jpg", "A1", None),
        ("A1_OU.jpg", "A1", None),
        ("IMG_0042.jpg", NO_ID, None),
        ("DCIM/100CANON/IMG_0042_R.jpg", NO_ID, "right"),
        ("2027-01-02/IMG_20270102_093015.jpg", NO_ID, None),
        ("1.2.840.99.5.1.dcm", NO_ID, None),
        ("left.jpg", NO_ID, "left"),
        ("OCTReport_R.jpg", NO_ID, "right"),
        ("20270102_R.jpg", NO_ID, "right"),
        ("20270102_093015_R_001.jpg", NO_ID, "right"),
        ("HOSP12.jpg", UNUSABLE, None),
        ("HOSP12/IMG_0042.jpg", UNUSABLE, None),
        ("IDRiD_001.jpg", UNUSABLE, None),
        ("0042.jpg", UNUSABLE, None),
        ("R_007.jpg", UNUSABLE, "right"),
        ("IMG_0042_R_HOSP12.jpg", UNUSABLE, "right"),
        ("20270102_19991231_R.jpg", UNUSABLE, "right"),
        ("smith_r_0042_OD.jpg", UNUSABLE, "right"),
        ("A1_20270102_093015_8841207_R.jpg", UNUSABLE, "right"),
        ("A1_SN8841207_R.jpg", UNUSABLE, "right"),
        ("9" * 65 + "_R.jpg", UNUSABLE, "right"),
        (EIDON_NAME, UNUSABLE, "right"),
    ],
)
def test_parse_filename_default_rules_give_expected_claim(name, patient, eye):
    assert get_patient_and_eye(name) == (patient, eye)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("A1_20270102_093015_R.jpg", (date(2027, 1, 2),)),
        ("A1_R_2027-01-02.jpg", (date(2027, 1, 2),)),
        ("A1_07012027_101500_R.jpg", (date(2027, 1, 7), date(2027, 7, 1))),
        ("A1_20012027_101500_R.jpg", (date(2027, 1, 20),)),
        (EIDON_NAME, (date(2027, 1, 7),)),
        ("A1_R_001.jpg", ()),
    ],
)
def test_parse_filename_timestamp_gives_acquisition_dates(name, expected):
    assert parse_filename(name).acquisition_dates == expected


def test_parse_filename_site_pattern_overrides_default_rules():
    pattern = r"(?P<date>\d{8})_(?P<patient>\d+)_(?P<eye>[RL])_\d+"
    assert get_patient_and_eye("sub/20270102_093015_r_1.JPG", pattern) == ("093015", "right")
    assert parse_filename("20270102_093015_r_1.JPG", pattern).acquisition_dates == (date(2027, 1, 2),)
    assert get_patient_and_eye("other_L.jpg", pattern) == (UNUSABLE, "left")
    assert get_patient_and_eye("IMG_1.jpg", pattern) == (NO_ID, None)
    assert get_patient_and_eye("0042/shot_OD.jpg", r"(?P<patient>\d+)/.*") == ("0042", "right")


@given(
    st.text(max_size=300)
    | st.lists(st.sampled_from(["R", "os", "20270102", "07012027", "_", "-", ".", "/", "7", " ", "\n"])).map("".join)
)
def test_parse_filename_any_name_gives_valid_id_or_none(name):
    metadata = parse_filename(name)
    assert metadata.id_claim.patient_id == normalize_patient_id(metadata.id_claim.patient_id)
    assert not (metadata.id_claim.patient_id and metadata.id_claim.is_unusable)
    assert not (metadata.eye and metadata.eye_conflict)
