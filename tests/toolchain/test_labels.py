"""Label file parsing."""

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepost import limits
from eyepost.errors import EyepostError
from eyepost_calibration.datasets.labels import read_labels

EXPECTED_ROWS = [("a.jpg", "007", 2, 1), ("b.jpg", "8", 0, None)]


@pytest.fixture
def read_label_text(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a.jpg", "b.jpg", "10_left.jpeg"):
        (tmp_path / "photos" / name).write_bytes(b"")

    def read_label_text(text, name="labels.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return read_labels(tmp_path / name)

    return read_label_text


def summarize_labels(labels):
    return [(label.path.name, label.patient, label.grade, label.dme) for label in labels]


@pytest.mark.parametrize(
    "text",
    [
        "file,patient,grade,dme\nphotos/a.jpg,007,2,1\nphotos/b.jpg,8,0,",
        "\ufeffFILE;Patient ID;Grade;DME\r\nphotos\\a.jpg;007;2,0;1\r\n;;;\r\n\r\nB.JPG;8;0;n/a\r\n",
        "Screening, January\n\nImage\tpatient\tlevel\tdme\na\t007\tModerate NPDR\t1\nb\t8\tNo DR\t\n",
        'sep=|\nfile|patient|grade|dme\n "a.jpg"| 007 |moderate|1.0\n'
        "file|patient|grade|dme\nb.jpg|8|No apparent retinopathy",
    ],
)
def test_read_labels_csv_variants_give_the_same_labels(read_label_text, text):
    assert summarize_labels(read_label_text(text)) == EXPECTED_ROWS


def test_read_labels_xlsx_with_title_rows_finds_the_table(read_label_text, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Hill post"], [], [None, "File", "Patient", "Grade", "DME"], *([None, *row] for row in EXPECTED_ROWS)):
        sheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert summarize_labels(read_labels(tmp_path / "labels.xlsx")) == EXPECTED_ROWS


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_read_labels_several_sheets_are_all_read_and_name_their_split(read_label_text, tmp_path, caplog):
    sheets = {
        "Validation": [["File", "Patient", "Grade", "DME"], EXPECTED_ROWS[0]],
        "Notes": [["Graded in March"]],
        "Test set": [["Level", "Image"], [0, "b.jpg"]],
    }
    labels = read_labels(write_workbook(tmp_path / "labels.xlsx", sheets))
    assert [(label.path.name, label.grade, label.split) for label in labels] == [
        ("a.jpg", 2, "val"),
        ("b.jpg", 0, "test"),
    ]
    (warning,) = caplog.messages
    assert "sheet 'Notes' is skipped" in warning


def test_read_labels_photo_on_two_sheets_names_both(read_label_text, tmp_path):
    sheets = {title: [["File", "Grade"], ["a.jpg", grade]] for grade, title in enumerate(("May", "June"))}
    with pytest.raises(EyepostError, match=r"sheet 'June', row 2: a\.jpg is also in sheet 'May', row 2"):
        read_labels(write_workbook(tmp_path / "labels.xlsx", sheets))


def test_read_labels_idrid_and_kaggle_files_parse_unedited(read_label_text):
    idrid = read_label_text(
        "Image name,Retinopathy grade,Risk of macular edema ,,,\na,3,2,,,\n,,,,,\n",
        "b. IDRiD_Disease Grading_Testing Labels.csv",
    )
    assert (summarize_labels(idrid), idrid[0].split) == ([("a.jpg", None, 3, 2)], "test")
    (kaggle,) = read_label_text("image,level\n10_left,4\n")
    assert (kaggle.patient, kaggle.eye, kaggle.grade) == ("10", "left", 4)


def test_read_labels_invalid_rows_are_all_reported_by_number(read_label_text):
    with pytest.raises(EyepostError) as raised:
        read_label_text(
            "title\nfile,patient,grade,split\na,1,0,train\nb,1,0,test\ngone,2,0,train\n10_left,3,-1,train\na,1,0,train\n"
        )
    errors = [line.partition(", ")[2] for line in str(raised.value).splitlines()]
    expected = [
        "row 4: patient 1 is in 'test'",
        "row 5: the photo gone",
        "row 6: '-1' is not a known grade",
        "row 7: a is also in row 3",
    ]
    assert [error[: len(prefix)] for error, prefix in zip(errors, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,score\na,1", "no header row"),
        ("file,grade,level\na,1,2", "two columns"),
        ("file,grade\na,1,5", "more cells"),
        ("file,grade\n", "no rows"),
    ],
)
def test_read_labels_ambiguous_table_raises(read_label_text, text, cause):
    with pytest.raises(EyepostError, match=cause):
        read_label_text(text)


def test_read_labels_over_row_limit_raises(read_label_text, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 60)
    with pytest.raises(EyepostError, match="over the limit"):
        read_label_text("file\n" + "a\n" * 70)


@given(
    st.binary(max_size=60) | st.text(',;"\r\n\t 02ab\0/.', max_size=60).map(lambda text: f"file,grade\n{text}".encode())
)
def test_read_labels_arbitrary_bytes_parse_or_raise_eyepost_error(read_label_text, tmp_path, content):
    (path := tmp_path / "any.csv").write_bytes(content)
    try:
        assert all(label.grade in (None, *range(5)) and label.path.is_file() for label in read_labels(path))
    except EyepostError as error:
        assert "any.csv" in str(error)
