import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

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


def test_windows_1252_is_read_and_announced(tmp_path):
    with pytest.warns(InputWarning, match="(?i)read as Windows-1252"):
        assert read(tmp_path, CLEAN.encode("cp1252")) == ROWS


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@given(st.text("ab é×µ°€’œß,\n", max_size=12))
def test_a_short_text_is_never_taken_for_another_encoding(tmp_path_factory, encoding, text):
    path, text = tmp_path_factory.getbasetemp() / "report.txt", f"CT {text} é."
    path.write_bytes(text.encode(encoding))
    assert read_utf8(path).decode() == text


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
        (b"\x1f\x8b\x08\x00\xff\xfe", "not readable text"),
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
