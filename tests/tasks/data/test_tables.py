import csv
import gzip
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files.dialect import HEAD_BYTES, numbers
from jepaflow.tasks.data.labels import tables
from jepaflow.tasks.data.labels.tables import read_table

CLEAN = "id,label,weight\n007,café,1.5\n008,dog,\n"
COLUMNS = {"id": ["007", "008"], "label": ["café", "dog"], "weight": ["1.5", ""]}
FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "decomposed accents": CLEAN.replace("é", "e\u0301").encode(),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "padding": CLEAN.replace(",", " , ").encode(),
    "titles": ("Study 4,,\nExported,today\n\n" + CLEAN).encode(),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,\n").encode(),
    "guarded zeros": CLEAN.replace("007", '="007"').encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(FORMS[form])
    assert read_table(tmp_path / "a.csv").columns == COLUMNS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-32"])
def test_a_short_table_with_one_or_two_accents_is_read_rightly(tmp_path, encoding):
    for word in ["é", "à", "naïve", "Größe", "São Paulo", "Ærø", "œdème", "µm", "37°C", "m²", "€5", "it’s", "½", "ÉTÉ"]:
        (tmp_path / "a.csv").write_text(f"id,label\n1,{word}\n", encoding)
        assert read_table(tmp_path / "a.csv").columns["label"] == [word]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("offset", [HEAD_BYTES - 1, HEAD_BYTES, 2 * HEAD_BYTES - 1])
def test_the_first_accent_may_be_far_down_and_on_the_edge_of_a_block(tmp_path, encoding, offset):
    rows = "id,label\n" + f"1,{'a' * 97}\n" * (offset // 100 - 1) + "2,"
    (tmp_path / "a.csv").write_text(rows.ljust(offset) + "é\n", encoding)
    assert read_table(tmp_path / "a.csv").columns["label"][-1] == "é"


@pytest.mark.parametrize("between", [0, HEAD_BYTES])
@pytest.mark.parametrize(("first", "last"), [("utf-8", "cp1252"), ("utf-8-sig", "cp1252"), ("cp1252", "utf-8")])
def test_rows_that_another_program_appended_may_have_another_encoding(tmp_path, first, last, between):
    content = "id,label\n1,café\n".encode(first) + b"0,a\n" * between + "2,Größe\n".encode(last)
    (tmp_path / "a.csv").write_bytes(content)
    columns = read_table(tmp_path / "a.csv").columns
    assert (columns["id"][0], columns["label"][0], columns["label"][-1]) == ("1", "café", "Größe")


def test_a_given_encoding_is_not_overruled(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, "cp1252")
    with pytest.raises(InputError, match="its text is not utf-8"):
        read_table(tmp_path / "a.csv", encoding="utf-8")


def test_a_workbook_reads_like_the_clean_table_unless_two_sheets_hold_tables(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Study 4"], [], list(COLUMNS), [7, "café", 1.5], ["008", "dog"]):
        book.active.append(row)
    book.active["A4"].number_format = "000"
    book.create_sheet("About", 0).append(["Made by the lab"])
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").columns == COLUMNS
    book.copy_worksheet(book["Sheet"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="several sheets"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"id,label\na,cat\nb,dog,large\nc,cat\n", "row 3 has 3 cells"),
        (b'id,label\na,"cat\nb,dog\n', "quote is never closed"),
        (b"id,label,label\na,cat,dog\n", "two columns"),
        (b"\xd0\xcf\x11\xe0", r"old \.xls"),
        (b"id," * 2001, "past the limit"),
        ("id;label\n1;кошка\n".encode("cp1251"), "neither Unicode nor Western"),
        ("id,label\n1,肺炎\n".encode("gbk"), "neither Unicode nor Western"),
        ("id,label\n1,正常\n".encode("shift_jis"), "neither Unicode nor Western"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.csv")


def test_the_size_limit_counts_unpacked_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 1 << 20)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" * (1 << 19)))
    with pytest.raises(InputError, match="past the limit"):
        read_table(tmp_path / "a.csv.gz")


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1,5", "1.234,5", "1,234"], [1.5, 1234.5, 1.234]),
        (["1,234.5", "1,234", "1 000"], [1234.5, 1234, 1000]),
        (["−2", "1e-3", "１２", "inf", "90+"], [-2, 0.001, 12, np.nan, np.nan]),
    ],
)
def test_a_column_tells_its_own_decimal_mark(texts, values):
    np.testing.assert_array_equal(numbers(texts), values)


def test_a_number_that_could_be_either_is_not_guessed():
    with pytest.raises(ValueError, match="1,234"):
        numbers(["1,234", "7"])
    assert (numbers(["1,234"], ",")[0], numbers(["1,234"], ".")[0]) == (1.234, 1234)


CELLS = st.text('abéß01 ,;|"', min_size=1, max_size=6).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_cells_come_back_whatever_the_separator_and_encoding(tmp_path, rows, separator, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "label"), *rows])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert list(zip(*read_table(tmp_path / "a.csv").columns.values(), strict=True)) == rows


@given(st.binary(max_size=60) | st.text('a1,;"\n\t #', max_size=60).map(str.encode))
def test_any_bytes_give_a_rectangular_table_or_an_input_error(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    try:
        columns = read_table(tmp_path / "a.csv").columns
    except InputError as error:
        assert "a.csv" in str(error)
    else:
        assert len(set(map(len, columns.values()))) == 1
