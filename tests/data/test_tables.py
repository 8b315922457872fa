import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.data.tables.dates import iso_dates
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.data.tables.io import read_table, write_table
from ctvlp.errors import InputWarning, ManifestError, OutputError

CLEAN = 'volume,report,patient\na.nii,"Café, ""old"" scar;\nstable.",007\nb.nii,NA,8\n'
ROWS = [
    {"volume": "a.nii", "report": 'Café, "old" scar;\nstable.', "patient": "007"},
    {"volume": "b.nii", "report": "NA", "patient": "8"},
]
SEMICOLONS = 'volume;report;patient\na.nii;"Café, ""old"" scar;\nstable.";007\nb.nii;NA;8\n'
SUFFIXES = [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"]


def read(tmp_path, data, name="table.csv", **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / name, **options).to_dict("records")


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": 'volume\treport\tpatient\na.nii\t"Café, ""old"" scar;\nstable."\t007\nb.nii\tNA\t8\n',
    "sep line": "sep=;\n" + SEMICOLONS,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Export, chest CT, 2024\n\n" + CLEAN,
    "padded title": "Résumé;;\n;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("b.nii", "\n,,\n  \nb.nii") + ",,\n\n",
    "empty column": CLEAN.replace("patient\n", "patient,\n").replace("7\n", "7,\n").replace("8\n", "8,\n"),
    "spaces": CLEAN.replace("volume,report,", " volume , report,").replace(',"Café', ', "Café'),
    "no last newline": CLEAN.rstrip(),
    "id as a formula": CLEAN.replace("007", '"=""007"""'),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == ROWS


def test_windows_1252_is_read(tmp_path):
    assert read(tmp_path, CLEAN.encode("cp1252")) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@given(st.text("ab é×µ°€’œß,\n", max_size=12))
def test_a_short_text_is_never_taken_for_another_encoding(tmp_path_factory, encoding, text):
    path, text = tmp_path_factory.getbasetemp() / "report.txt", f"CT {text} é."
    path.write_bytes(text.encode(encoding))
    assert read_utf8(path).decode() == text


def test_an_empty_file_is_not_logged_as_undecodable(tmp_path, caplog):
    (tmp_path / "report.txt").touch()
    assert read_utf8(tmp_path / "report.txt") == b"" and not caplog.text


def test_a_header_of_unknown_names_is_found_beneath_a_title(tmp_path):
    assert read(tmp_path, "Export\nName;Text\nx;a, b, c\n") == [{"Name": "x", "Text": "a, b, c"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("volume,report\na.nii,one, two\n", "line 2 has 3 cells where the header has 2"),
        ("volume,report,patient\na.nii,broken\nline,1\n", "line 2 has 2 cells"),
        ('volume,report\na.nii,"unclosed\nb.nii,"next"\n', "line 2 has a quote that is not closed"),
        ('Title\nvolume,report\na.nii,fine\nb.nii,"cut sho', "line 4 has a quote"),
        ("volume,volume\na,b\n", "two columns named 'volume'"),
        ("volume\na\0\n", "line 2 holds a NUL"),
        (b"\x1f\x8b\x08\x00\xff\xfe", "not a text file"),
        (b"PK\x03\x04junk", "not a readable workbook"),
        (b"PAR1junk", "not readable Parquet"),
        ("\n\n", "is empty"),
        ("", "is empty"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(tmp_path, data, cause):
    with pytest.raises(ManifestError, match=f"table.csv: .*{cause}"):
        read(tmp_path, data)


def test_json_lines_keep_ids_and_name_a_bad_line(tmp_path):
    lines = '{"patient": 12345678901234567890, "spacing": [0.5, 1, 2]}\n\n{"patient": "007", "x": true}\n'
    assert read(tmp_path, lines, "t.jsonl") == [
        {"patient": "12345678901234567890", "spacing": "0.5 1 2", "x": ""},
        {"patient": "007", "spacing": "", "x": "true"},
    ]
    with pytest.raises(ManifestError, match="line 4 is not valid JSON"):
        read(tmp_path, lines + "{oops\n", "t.jsonl")


def test_integer_ids_that_became_floats_read_as_integers(tmp_path):
    pd.DataFrame({"patient": [12345678901, None], "x": 1}, index=[5, 3]).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").to_dict("list") == {"patient": ["12345678901", ""], "x": ["1", "1"]}


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for title in ("2023", "2024"):
        sheet = book.create_sheet(title)
        for row in (["Chest CT"], [], ["volume", "patient", "Emphysema"], [f"{title}.nii", 7, True]):
            sheet.append(row)
        sheet["B4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    with pytest.warns(InputWarning, match="only the sheet '2023' was read, not '2024'"):
        rows = read_table(tmp_path / "t.xlsx").to_dict("records")
    assert rows == [{"volume": "2023.nii", "patient": "007", "Emphysema": "true"}]
    assert read_table(tmp_path / "t.xlsx", join_sheets=True)["volume"].tolist() == ["2023.nii", "2024.nii"]


def workbook(path, rows, merged=(), replace=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    if replace:
        with zipfile.ZipFile(path) as archive:
            parts = {
                name: archive.read(name).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
                for name in archive.namelist()
            }
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data.replace(*replace))
    return path


def test_a_merged_cell_belongs_to_all_its_rows(tmp_path):
    rows = [["Chest CT"], ["volume", "patient", "Findings"], [None, None, "Emphysema", "Atelectasis"]]
    rows += [["a", "P1", 1, 0], ["b", None, 0, 0], [], ["c", None, None, 1], ["d", "P2", 1, 1], []]
    path = workbook(tmp_path / "t.xlsx", rows, ["A1:D1", "A2:A3", "B2:B3", "C2:D2", "B4:B7", "A8:A9", "B8:B9"])
    assert read_table(path).to_dict("list") == {
        "volume": ["a", "b", "c", "d"],
        "patient": ["P1", "P1", "P1", "P2"],
        "Emphysema": ["1", "0", "", "1"],
        "Atelectasis": ["0", "0", "1", "1"],
    }


def test_a_formula_needs_a_stored_result(tmp_path):
    path, rows = tmp_path / "t.xlsx", [["Printed on", "=TODAY()"], ["volume", "size", "Lung nodule"], ["a", 9, 1]]
    assert len(read_table(workbook(path, rows))) == 1
    rows.append(["b", 9, "=IF(B4>5,1,0)"])
    for stored in (b"<v/>", b"<v>0</v>"):  # as openpyxl and XlsxWriter leave it
        with pytest.raises(ManifestError, match=r"formulas with no stored result \(1, the first in C4"):
            read_table(workbook(path, rows, replace=(b"<v/>", stored)))
    assert read_table(workbook(path, rows, replace=(b"<v/>", b"<v>1</v>")))["Lung nodule"].tolist() == ["1", "1"]


def test_a_workbook_has_numbers_as_numbers_and_text_as_text(tmp_path):
    columns = {"id": ["007", "1e3"], "score": [0.25, None], "call": pd.array([None, 1], "Int64"), "n": [10**17, 3]}
    write_table(pd.DataFrame(columns), tmp_path / "t.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "t.xlsx").active.values)
    assert rows == [tuple(columns), ("007", 0.25, None, str(10**17)), ("1e3", None, 1, 3)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_its_owner_can_read_a_table_of_reports(tmp_path, suffix):
    write_table(pd.DataFrame(ROWS), tmp_path / f"t{suffix}")
    assert not (tmp_path / f"t{suffix}").stat().st_mode & 0o077


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%Y", "%Y-%m-%dT23:30-05:00"],
)
def test_dates_in_any_spelling(form):
    days = pd.Series(pd.to_datetime(["2024-02-01", "2023-11-25", None]))
    assert iso_dates(days.dt.strftime(form).fillna("n/a")).tolist() == ["2024-02-01", "2023-11-25", ""]


def test_a_date_with_two_readings_is_not_guessed():
    assert iso_dates(pd.Series(["01/02/2024", "03/03/2024", "45323", "7"])).tolist() == [
        "",
        "2024-03-03",
        "2024-02-01",
        "",
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(st.lists(st.text("ab1=+-@'\",;|\t\n é\u2028", max_size=6), min_size=1, max_size=6))
def test_any_text_survives_the_round_trip(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    columns = {"volume": [f"{number}.nii" for number in range(len(texts))], "report": texts, "=x": texts[::-1]}
    write_table(pd.DataFrame(columns), path, overwrite=True)
    assert read_table(path).to_dict("list") == columns


def test_no_cell_is_written_as_a_formula(tmp_path):
    frame = pd.DataFrame({"report": ["=1+1", "-2+3", "@A1"], "x": pd.array([-1, None, 1], "Int8")})
    write_table(frame, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "report,x\n'=1+1,-1\n'-2+3,\n'@A1,1\n"
    write_table(frame, tmp_path / "t.xlsx")
    assert openpyxl.load_workbook(tmp_path / "t.xlsx").active["A2"].data_type == "s"


def test_a_table_is_written_whole_or_not_at_all(tmp_path):
    (tmp_path / "t.csv").write_text("mine")
    for name, cause in [("t.csv", "already exists"), ("t.xlsx", "more text than"), ("t.doc", "not a table's name")]:
        with pytest.raises(OutputError, match=cause):
            write_table(pd.DataFrame({"report": ["x" * 40_000]}), tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"t.csv": "mine"}
