import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from model_modifier.errors import RefusalError
from model_modifier.evaluate import glue
from model_modifier.evaluate.results import append_result, read_results, write_text
from model_modifier.evaluate.tables import read_texts
from tests.evaluate.tiny import MRPC_HEADER, shared_data

ROWS = ['1\t1\t2\t" It rains , she said .\tIt rains . "', '0\t3\t4\t" Yes "\tCafé ; no']
PAIRS = [('" It rains , she said .', 'It rains . "'), ('" Yes "', "Café ; no")]
CLEAN = "\n".join([MRPC_HEADER, *ROWS]) + "\n"


def spreadsheet(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "dev.tsv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "dev.tsv"

    return save


CELLS = [line.split("\t") for line in CLEAN.splitlines()]
SAME_TABLE = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": CLEAN.replace("\n", "\n\n\t\t\t\t\n"),
    "title": "MRPC, dev set\n\n" + CLEAN,
    "upper-case header": CLEAN.replace(MRPC_HEADER, MRPC_HEADER.upper()),
    "trailing tabs": CLEAN.replace("\n", "\t\t\n"),
    "other column order": "\n".join("\t".join(cells[::-1]) for cells in CELLS),
    "quoted by a spreadsheet": spreadsheet(CELLS, delimiter="\t"),
    "all quoted": spreadsheet(CELLS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "quoted, with a leading space": spreadsheet(CELLS, delimiter="\t").replace('"""', '" ""', 1),
    "labels as decimals": CLEAN.replace("\n1", "\n1.0").replace("\n0", "\n0E+00"),
    "commas": spreadsheet(CELLS),
    "semicolons": spreadsheet(CELLS, delimiter=";"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(saved, form):
    assert glue.read_mrpc(saved(SAME_TABLE[form])) == glue.LabelledTexts(PAIRS, [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1\t5\t6\tonly one\n", r"dev.tsv:4: 4 fields"),
        (CLEAN + "\n1\t5\t6\ta\tb\tc\n", r"dev.tsv:5: 6 fields"),
        (CLEAN + "2\t5\t6\ta\tb\n", r"dev.tsv:4: the label is '2'"),
        (CLEAN + "1\t5\t6\t\tb\n", r"dev.tsv:4: the column '#1 String' is empty"),
        (ROWS[0] + "\n" + CLEAN, r"dev.tsv:1: a row lies above the header"),
        ("\n".join(ROWS), r"dev.tsv:1: expected a header"),
        (MRPC_HEADER, r"no rows"),
        (spreadsheet([CELLS[0], [1, 1, 2, "a", f"b\n{ROWS[1]}"]]), r"dev.tsv:2: a cell holds the rows below it"),
        (CLEAN.encode("cp1252"), r"dev.tsv:3: this is not UTF-8"),
        ('label,sentence1,sentence2\n1,a,b\n1,"a,b\n0,c,d\n', r"dev.tsv:3: .* quotes"),
    ],
)
def test_a_malformed_table_is_refused_with_its_line(saved, content, message):
    with pytest.raises(RefusalError, match=message):
        glue.read_mrpc(saved(content))


@settings(derandomize=True, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.text('"a ,;\u2028\x0c').filter(str.strip), st.integers(0, 1)), min_size=1, max_size=5))
def test_no_quote_or_separator_loses_a_row(saved, rows):
    raw = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert glue.read_sst2(saved(raw)).labels == [label for _, label in rows]


def test_glue_files_are_read_whole():
    mrpc, sst2 = glue.read_mrpc(shared_data("mrpc/dev.tsv")), glue.read_sst2(shared_data("sst2/dev.tsv"))
    assert (len(mrpc.labels), sum(mrpc.labels), len(sst2.labels), sum(sst2.labels)) == (408, 279, 872, 444)


def test_a_line_of_text_is_one_text_or_a_pair(saved):
    assert read_texts(saved('\ufeff"a" b\r\n\r\nc\td\t\r\ne\u2028f')) == ['"a" b', ("c", "d"), "e\u2028f"]
    with pytest.raises(RefusalError, match=r"dev.tsv:2: 3 tab-separated"):
        read_texts(saved("a\nb\tc\td\n"))
    with pytest.raises(RefusalError, match="no text"):
        read_texts(saved("\n \n"))


def test_f1_is_that_of_class_one():
    assert glue.score([1, 1, 1, 0, 0], [1, 1, 0, 1, 0]) == glue.Score(3, 5, pytest.approx(2 / 3))


def test_results_gain_rows_and_columns_and_hold_no_formula(tmp_path):
    file = tmp_path / "f1.csv"
    append_result(file, "=SUM(1,2)", {"a": -1.5})
    append_result(file, "second", {"b": 2})
    assert read_results(file) == [{"model": "'=SUM(1,2)", "a": "-1.5", "b": ""}, {"model": "second", "a": "", "b": "2"}]


def test_results_never_replace_another_table_or_a_folder(saved):
    file = saved(CLEAN)
    with pytest.raises(RefusalError, match="earlier results"):
        append_result(file, "model", {})
    with pytest.raises(RefusalError, match="not a file"):
        write_text(file.parent, "")
    assert file.read_text(encoding="utf-8") == CLEAN
