"""Which rows, columns and labels are read from a list or table."""

import csv
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tasclib import InputError
from tasclib.app.inputs import readers
from tasclib.data.names import get_class_words

ROWS = [("001", "cat", 1, 0), ("002", "cat", 1, 0), ("010", "dog", 0, 1), ("011", "dog", 0, 1)]
EXPECTED = (["001.jpg", "002.jpg", "010.jpg", "011.jpg"], ["cat", "cat", "dog", "dog"])


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    """Return a function that reads text as a source beside four images, and returns their names and labels."""
    for name in EXPECTED[0]:
        (tmp_path / name).touch()

    def read_text(text, name="labels.csv", **settings):
        if text is not None:
            (tmp_path / name).write_text(text, encoding="utf-8")
        paths, labels = readers.read_source(tmp_path / name, **settings)
        return [Path(path).name for path in paths], labels

    return read_text


TABLES = {
    "further columns": "image_id,label,variety,age\n" + format_rows("{0}.jpg,{1},X7,4{2}"),
    "label first": "label,img\n" + format_rows("{1},{0}.jpg"),
    "label first, no header": format_rows("{1},{0}.jpg"),
    "tabs": "Photos, spring\n\nclass\tfile\tnote\n" + format_rows("{1}\t{0}.jpg\ta, b; c"),
    "other language": "sep=;\nTier;Bild\n" + format_rows("{1};{0}.jpg"),
    "ids": "id,breed\n" + format_rows("{0},{1}"),
    "ids under a title": "Source,our lab\n\nid;image_name;label\n" + format_rows("{2};{0};{1}"),
    "pandas index": ",path,label\n" + format_rows("7,{0}.jpg,{1}"),
    "pandas index, twice": ",Unnamed: 0,fn,target,fold\n" + format_rows("7,7,{0}.jpg,{1},{2}"),
    "roboflow": "filename, Unlabeled, cat, dog\n" + format_rows("{0}.jpg, 0, {2}, {3}"),
    "isic": "image,cat,dog,UNK\n" + format_rows("{0},{2}.0,{3}.0,0.0"),
    "get_dummies": "path,label_cat,label_dog\n" + format_rows("{0}.jpg,{2},{3}"),
    "one-hot in words": "Path,Label cat,Label dog\n" + format_rows("{0}.jpg,{2},{3}"),
    "label studio choices": "image,choice\n" + format_rows('{0}.jpg,"{{""choices"": [""{1}""]}}"'),
    "choices without a header": format_rows('{0}.jpg,"{{""choices"": [""{1}""]}}"'),
    "raw file column": "original,preview,label\n" + format_rows("{0}.dng,{0}.jpg,{1}"),
    "label studio": "annotator,choice,id,image\n" + format_rows("1,{1},7,/data/local-files/?d={0}.jpg"),
    "number and name": "path,label,class_name\n" + format_rows("{0}.jpg,{2},{1}"),
    "mask column": "mask,image,label\n" + format_rows("{0}_m.png,{0}.jpg,{1}"),
    "note of two lines": "path,label,note\n" + format_rows('{0}.jpg,{1},"sharp,\nbut dark"'),
    "comment and repeated header": "path,label\n# checked, twice\npath,label\n" + format_rows("{0}.jpg,{1}"),
    "json lines": "\n" + format_rows('{{"label": ["{1}"], "file_name": "{0}.jpg", "box": {{"x": 1}}}}'),
    "list with comments": "# 003.jpg cow\n" + format_rows("{0}.jpg {1} # checked"),
}


@pytest.mark.parametrize("form", TABLES)
def test_common_table_forms(read, form):
    assert read(TABLES[form]) == EXPECTED


INVALID_TABLES = {
    'path,label,note\n001.jpg,cat,ok\n002.jpg,dog,"blurry\n010.jpg,cow,ok\n': "line 3: a quote",
    'path,label,note\n001.jpg,cat,"a\nb"\n\n002.jpg,dog,"blurry\n010.jpg,cow,ok\n': "line 5: a quote",
    'id,label,note\n001,cat,ok\n002,dog,"blurry\n010,cow,"dark\n011,hen,ok\n': "line 3: a quote",
    "path,label\n001.jpg,cat\n002.jpg,dog\n010.jpg,NA\n011.jpg,#N/A\n": "no label on line 4, 5",
    "001.jpg cat\n002.jpg dog\n010.jpg None\n011.jpg nan\n": "no label on line 3, 4.*class_names",
    '{"file": "001.jpg", "label": null}\n{"file": "002.jpg"}\n': "no label on line 1, 2",
    '{"file": "001.jpg", "label": "a"}\n{"file": \n': "line 2: expected one JSON object",
    '{"file": "001.jpg", "label": ["a", "b"]}\n': "line 1.*several values",
    "file,cat,dog\n001.jpg,1,0\n002.jpg,1,1\n": "several of the columns cat, dog on line 3",
    "file,cat,dog\n001.jpg,1,0\n002.jpg,0,0\n": "no label on line 3",
    "file,species,colour\n" + format_rows("{0}.jpg,{1},red"): "'file', 'species', 'colour'.*label_column",
    "file,label,category\n" + format_rows("{0}.jpg,{1},pet"): "'file', 'label', 'category'.*label_column",
    "left,right,label\n" + format_rows("{0}.jpg,001.jpg,{1}"): "'left', 'right', 'label'.*path_column",
    "path,label,label\n" + format_rows("{0}.jpg,{1},x"): "two columns",
    format_rows("{0}.jpg,{1},45"): "'1', '2', '3'.*label_column",
    format_rows("{0}.jpg {2} {3}"): "several values",
    "path label camera\n" + format_rows("{0}.jpg {1} left"): "commas or tabs",
    "001.jgp cat\n002.jpg cat\n010.jpg dog\n": "line 1",
    "cat,001.jgp\ncat,002.jpg\ndog,010.jpg\n": "line 1",
    "path,label\n001.jpg,cat\n001.jpg,dog\n": r"'cat' \(line 2\) and 'dog' \(line 3\)",
    "path,part\n001.jpg,train\n002.jpg,test\n": "splits",
    "id,label\n1,cat\n2,dog\n": r"don't exist: 1 \(line 2\)",
    "path,label\n001.jpg,cat\n# 9.jpg,dog\n": r"# 9.jpg \(line 3\)",
    "path,label\n001.jpg,cat\n002.jpg" + ",x" * 40: "line 3: more cells",
    "file,cat,dog\n" + format_rows("{0}.jpg,{2},{3}") + "001.jpg,x,0": "line 6.*'cat' holds 'x'",
    "file,age\n" + format_rows("{0}.jpg,4{2}"): "'file', 'age'.*label_column",
    "path,label\n": "no images",
    "path,label\n001.jpg,cat\n002.jpg,dog\n010.jpg,???\n011.jpg,N.A.\n": "no label on line 4, 5",
    'label,path\ncat,"001.jpg\ndog,002.jpg"\n': "don't exist",
}


@pytest.mark.parametrize(("text", "expected_message"), INVALID_TABLES.items())
def test_invalid_table_error_names_file_and_cause(read, text, expected_message):
    with pytest.raises(InputError, match=expected_message) as caught:
        read(text)
    assert "labels.csv" in str(caught.value)


def test_named_columns(read, tmp_path):
    text = "A title\nOther,Nr,Species,Colour\n" + format_rows("001,{0},{1},red")
    assert read(text, path_column="Nr", label_column="species") == EXPECTED
    assert readers.read_images(tmp_path / "labels.csv", path_column="Nr")[1] == str(tmp_path / "002.jpg")
    assert read(format_rows("{0}.jpg,45,{1}"), label_column="3") == EXPECTED
    assert read("file,cat,dog,age\n" + format_rows("{0}.jpg,{2},{3},45"), label_column="cat, dog") == EXPECTED


def test_ineffective_column_setting_is_refused(read, tmp_path):
    with pytest.raises(InputError, match="no column 'kind'.*'path', 'label'"):
        read("path,label\n" + format_rows("{0}.jpg,{1}"), label_column="kind")
    with pytest.raises(InputError, match="Both `labels` and label_column"):
        read(None, labels=EXPECTED[1], label_column="label")
    with pytest.raises(InputError, match="no header"):
        read(format_rows("{0}.jpg {1}"), label_column="kind")
    for source, labels in ((tmp_path, None), (np.eye(2), [0, 1]), (tmp_path / "labels.csv", EXPECTED[1])):
        with pytest.raises(InputError, match="not a table"):
            readers.read_source(source, labels, path_column="file")
    assert readers.read_images(tmp_path, path_column="file") == readers.read_images(
        tmp_path / "labels.csv", None, "file"
    )


def test_workbooks(read, tmp_path):
    table = pd.DataFrame({"id": [row[0] for row in ROWS], "label": EXPECTED[1]})
    with pd.ExcelWriter(tmp_path / "l.xlsx") as book:
        pd.DataFrame({"About": ["Our photos"]}).to_excel(book, sheet_name="notes")
        table.to_excel(book, sheet_name="train", startrow=2, startcol=1)
    assert read(None, "l.xlsx") == EXPECTED
    with pd.ExcelWriter(tmp_path / "l.xlsx", mode="a") as book:
        table.to_excel(book, sheet_name="test")
    with pytest.raises(InputError, match="several sheets: train, test"):
        read(None, "l.xlsx")
    table.assign(label=["cat", "#N/A", None, "dog"]).to_excel(tmp_path / "l.xlsx")
    with pytest.raises(InputError, match="no label on line 3, 4"):
        read(None, "l.xlsx")
    with pytest.raises(InputError, match="as a workbook"):
        read("not a workbook", "l.xlsx")


@pytest.mark.parametrize(("header", "gap"), [("path,label\n", ","), ("", " ")])
def test_hash_in_file_name_is_not_a_comment(read, tmp_path, header, gap):
    (tmp_path / "# 1.jpg").touch()
    assert read(f"{header}# 1.jpg{gap}cow\n001.jpg{gap}cat\n") == (["# 1.jpg", "001.jpg"], ["cow", "cat"])


def test_class_names_declares_a_placeholder_as_class(read):
    text = "path,label\n001.jpg,NA\n002.jpg,None\n010.jpg,EU\n"
    assert read(text, class_names={"NA": "North America", "None": "no region"})[1] == ["NA", "None", "EU"]
    assert read("path,label\n001.jpg,none\n002.jpg,mild\n")[1] == ["none", "mild"]


def test_spellings_merge_into_one_class(read):
    assert read("001.jpg Cat.\n002.jpg cat\n010.jpg cat\n011.jpg dog\n")[1] == ["cat", "cat", "cat", "dog"]


def test_numeric_labels_merge_by_value(read):
    assert read("path,label\n001.jpg,-1.0\n002.jpg,-1\n010.jpg,01\n011.jpg,1.0\n")[1] == ["-1", "-1", "1", "1"]


def test_numeric_class_names_keep_numeric_labels(read, tmp_path):
    for directory in ("n1", "n2"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.jpg").touch()
    assert read("n2/a.jpg 0\nn1/a.jpg 1\n")[1] == ["n2", "n1"]
    for names in (["dog", "cat"], {0: "dog", 1: "cat"}, {"n2": "dog", "n1": "cat"}):
        assert get_class_words(read(None, class_names=names)[1], names) == ["dog", "cat"]


@pytest.mark.parametrize("blank", [np.nan, None, pd.NA, " ", "?", "n/a", "#N/A"])
def test_missing_value_in_label_array_is_refused(blank):
    with pytest.raises(InputError, match="no label in row 1"):
        readers.read_source(np.eye(3), ["cat", blank, "dog"])


@pytest.mark.slow
@pytest.mark.parametrize(("header", "row"), [("", "{}.jpg {}\n"), ("id,label\n", "{},{}\n")])
def test_long_list_lists_each_directory_at_most_once(read, header, row, monkeypatch):
    listed_directories, list_directory = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed_directories.append(path) or list_directory(path))
    assert read(header + "".join(row.format(*cells) for cells in ROWS) * 30_000)[1] == EXPECTED[1] * 30_000
    assert len(listed_directories) == len(set(listed_directories))


def test_underscores_and_spaces_give_one_class(read):
    assert read("001.jpg desk_lamp\n002.jpg desk_lamp\n010.jpg Desk lamp\n011.jpg dog\n")[1][2] == "desk_lamp"


def test_label_array_is_normalized_like_a_table():
    labels = ["mug", "mug.", '{"choices": ["Mug"]}', "dog"]
    assert readers.read_source(np.eye(4), labels)[1] == ["mug", "mug", "mug", "dog"]
    names = {"a": "lower case a", "A": "capital a", "-": "minus"}
    assert readers.read_source(np.eye(3), list(names), class_names=names)[1] == list(names)


@pytest.mark.parametrize(
    "file_name", ["a\nb.jpg", "a\rb.jpg", "a\r\nb.jpg", 'a.jpg,x\n"b".jpg', "a\N{LINE SEPARATOR}b.jpg"]
)
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_line_break_in_file_name_survives_csv(read, tmp_path, file_name, line_ending):
    (tmp_path / file_name).touch()
    with open(tmp_path / "labels.csv", "w", encoding="utf-8", newline="") as stream:
        table = [["path", "label", "score"], [file_name, "cow", 1], ["001.jpg", "cat", 1], [file_name, "cow", 1]]
        csv.writer(stream, lineterminator=line_ending).writerows(table)
    assert read(None) == ([file_name, "001.jpg", file_name], ["cow", "cat", "cow"])
