"""`pack --labels` with tables, as people and programs write them."""

import csv
import io
import json
import math
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import shardline as sl
from helpers import contents, load, tool, tool_json, write_files

PICTURES = {"img/a.jpg": "a", "img/B.jpg": "b", "img/é.jpg": "e"}
TABLES = {
    "plain": "file_name,label\nimg/a.jpg,cat\nimg/B.jpg,dog\nimg/é.jpg,cat\n",
    "mark and crlf": "\ufefffile_name,label\r\nimg/a.jpg,cat\r\nimg/B.jpg,dog\r\nimg/é.jpg,cat\r\n",
    "semicolons": "File Name;LABEL;note\na.JPG;cat;1,5\nb.jpg; dog ;x\né.jpg;cat;\n".encode("cp1252"),
    "unicode text": "label\tpath\r\ncat\timg\\a.jpg\r\ndog\timg\\B.jpg\r\ncat\timg\\é.jpg\r\n".encode(
        "utf-16"
    ),
    "title and blanks": 'Labels, from the lab,,\n\n,,\nimage,class,\nC:\\data\\img\\a.jpg,cat,\n,,\n\n./img/B.jpg,dog,\n"img/é.jpg","cat",\n',
    "accents apart": "file,label\na.jpg,cat\nB.jpg,dog\ne\u0301.jpg,cat\n",
    "old line ends": '{"file": "a.jpg", "label": " cat "}\r{"file": "B.jpg", "label": "dog"}\r{"file": "é.jpg", "label": "cat"}',
    "no header": "a,cat\nB,dog\né,cat",
    "separator hint": "sep=;\nid;species\na;cat\nB;dog\né;cat\n",
    "spaces": "img/a.jpg cat\nimg/B.jpg dog\nimg/é.jpg cat\n",
    "json lines": '\ufeff{"file_name": "img/a.jpg", "label": "cat"}\r\n\n{"label": "dog", "file_name": "img/B.jpg"}\n{"file_name": "img/é.jpg", "label": "cat", "x": 1}',
}


def labelled(tmp_path, table, *flags, files=PICTURES, status=0):
    source = write_files(tmp_path / "files", {**files, "metadata.csv": table})
    return tool(
        "pack", source, tmp_path / "out", "--labels", source / "metadata.csv", "--json", *flags, status=status
    )


@pytest.mark.parametrize("name", TABLES)
def test_a_table_joins_however_it_was_saved(tmp_path, name):
    warnings = labelled(tmp_path, TABLES[name]).stderr
    assert "taken as windows-1252" in warnings if name == "semicolons" else warnings == ""
    assert {key: sample["cls"] for key, sample in contents(tmp_path / "out").items()} == {
        "img/a": b"0",
        "img/B": b"1",
        "img/é": b"0",
    }
    assert sl.Dataset(tmp_path / "out").classes == ["cat", "dog"]


def test_a_row_keeps_its_types_and_its_caption(tmp_path):
    labelled(
        tmp_path,
        'file,label,score,code,caption\na.jpg,7,0.5,007,"A, ""b""\nc"\nB.jpg,2,,1,d\né.jpg,2,1,2,e\n',
    )
    sample = contents(tmp_path / "out")["img/a"]
    assert json.loads(sample["json"]) == {
        "file": "a.jpg",
        "label": 7,
        "score": 0.5,
        "code": "007",
        "caption": 'A, "b"\nc',
    }
    assert (sample["cls"], sample["txt"], sl.Dataset(tmp_path / "out").classes) == (b"7", b'A, "b"\nc', None)


def test_labels_that_look_alike_are_joined_or_refused(tmp_path):
    table = "file,label\na.jpg,café\nB.jpg,cafe\u0301\né.jpg,Café.\n"
    assert "would be different classes" in labelled(tmp_path, table, status=2).stderr
    labelled(tmp_path, table, "--literal-labels")
    assert sl.Dataset(tmp_path / "out").classes == ["Café.", "café"]


def test_rows_and_files_without_a_partner_are_reported(tmp_path):
    done = labelled(tmp_path, "file_name,label\ngone.jpg,1\nother/B.jpg,1\na.jpg,0\n")
    assert (json.loads(done.stdout)["rows_without_file"], json.loads(done.stdout)["samples_without_row"]) == (
        2,
        2,
    )
    assert "gone.jpg on line 2" in done.stderr and "img/é.jpg" in done.stderr
    assert len(contents(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\nB.jpg,1\nb.jpg,2\n", "B.jpg (line 2) and b.jpg (line 3) both mean"),
        ("file,label\r\n\r\nB.jpg,big, red\r\n", "line 3 has more cells"),
        ("B.jpg,One two three.\nimg/a.jpg,Four, five six.\n", "line 2 has more cells than line 1"),
        ("file,label\nB.jpg,x\n".encode("utf-16-le"), "--encoding utf-16le"),
        (b"PAR1\0\0", "not a whole Parquet file"),
        ("file,label\na.jpg,1\n", "several files are called a.jpg"),
        ("file,label\nx.jpg,1\n", "no column of"),
        ("file,label\nB.jpg,big, red\n", "line 2 has more cells"),
        ('file,label\nB.jpg,"big\nimg/a.jpg,small\n', "quote on line 2 is not closed"),
        ('{"file": "B.jpg"}\n{"file": \n', "line 2 is not one JSON object"),
        ('// exported\n{"file": "B.jpg", "label": 1}\n', "line 1 is not one JSON object"),
        (
            '{"images": [{"id": 1, "file_name": "B.jpg"}], "categories": [{"id": 3, "name": ""}]}',
            "3 has no name",
        ),
        ("file,label\n", "has no rows"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_table_that_would_mislabel_is_refused(tmp_path, table, message):
    assert message in labelled(tmp_path, table, files=PICTURES | {"other/a.jpg": ""}, status=1).stderr


def test_labels_that_only_look_like_numbers_are_not_changed_in_silence(tmp_path):
    files = write_files(tmp_path / "files", {f"{name}.bin": "x" for name in "abc"})
    tables = write_files(
        tmp_path,
        {
            "lists.csv": 'file,labels\na.bin,"1,5"\nb.bin,"1,10"\nc.bin,2',
            "gap.csv": "file,label\na.bin,2\nb.bin,10\nc.bin,n/a",
        },
    )
    lists = ("pack", files, tmp_path / "lists", "--labels", tables / "lists.csv")
    assert "--label-separator ','" in tool(*lists, status=2).stderr
    tool(*lists, "--literal-labels")
    assert json.loads(contents(tmp_path / "lists")["b"]["json"])["labels"] == "1,10"
    gap = tool("pack", files, tmp_path / "gap", "--labels", tables / "gap.csv", status=2)
    assert '"n/a" is not' in gap.stderr


def members(tmp_path, extension):
    """Each sample's member by key, parsed by its extension."""
    parse = {
        "cls": int,
        "txt": bytes.decode,
        "json": json.loads,
        "cls.npy": lambda it: np.load(io.BytesIO(it)).tolist(),
    }
    return {
        key: parse[extension](it[extension])
        for key, it in contents(tmp_path / "out").items()
        if extension in it
    }


def class_names(tmp_path):
    classes = sl.Dataset(tmp_path / "out").classes
    return {key: classes[number] for key, number in members(tmp_path, "cls").items()}


def numbered(numbers, extension="png"):
    return {f"{number}.{extension}": "" for number in numbers}


@pytest.mark.parametrize("absent", [None, 101])
def test_each_of_a_thousand_numbered_rows_labels_its_own_file(tmp_path, absent):
    present = [n for n in range(1000) if n != absent]
    labelled(tmp_path, "id,label\n" + "".join(f"{n},{n % 7}\n" for n in range(1000)), files=numbered(present))
    assert members(tmp_path, "cls") == {str(n): n % 7 for n in present}


IDS = [3, 5, 0, 1, 4, 2]


@pytest.mark.parametrize("label", ["label", "species"])
def test_the_index_of_pandas_is_not_taken_for_ids(tmp_path, label):
    table = f",img_id,{label}\n" + "".join(f"{row},{n},{10 * n}\n" for row, n in enumerate(IDS))
    labelled(tmp_path, table, files=numbered(range(6), "jpg"))
    assert members(tmp_path, "cls") == {str(n): 10 * n for n in IDS}


@pytest.mark.parametrize("header", [",subject,label\n", "id,subject,label\n", "left,right,label\n", ""])
def test_two_columns_that_both_name_files_are_refused_until_one_is_chosen(tmp_path, header):
    table = header + "".join(f"{row},{n},{10 + n}\n" for row, n in enumerate(IDS))
    assert "--file-column 2" in labelled(tmp_path, table, files=numbered(range(6)), status=1).stderr
    labelled(tmp_path, table, "--file-column", 2, "--label-column", 3, files={})
    assert members(tmp_path, "cls") == {str(n): 10 + n for n in IDS}


def test_row_numbers_are_not_taken_when_the_ids_match_nothing(tmp_path):
    table = ",img_id,label\n" + "".join(f"{row},photo_{n}x,{n}\n" for row, n in enumerate(IDS))
    assert '"img_id" names no file' in labelled(tmp_path, table, files=numbered(range(6)), status=1).stderr


@pytest.mark.parametrize("header", ["id,file_name", ",subject", "index,PetID"])
@pytest.mark.parametrize("spelling", ["{}.jpeg", "{:04d}", "{}.0"])
def test_a_counter_does_not_win_over_names_that_are_misspelt(tmp_path, header, spelling):
    rows = "".join(f"{row},{spelling.format(n)},{n}\n" for row, n in enumerate(IDS))
    refusal = labelled(tmp_path, f"{header},label\n{rows}", files=numbered(range(6)), status=1).stderr
    assert f'has "{spelling.format(3)}" where the file is 3.png' in refusal


@pytest.mark.parametrize("table", ["7,a\n8,b", "7.0,a\n8.0,b", "007.png#0\tA cat.\n007.png#1\tA pet."])
def test_names_that_all_but_match_are_shown_beside_their_file(tmp_path, table):
    assert "where the file is 007.png" in labelled(tmp_path, table, files={"007.png": ""}, status=1).stderr


@pytest.mark.parametrize("header", [",id", "index,id", '"","Id"', "Unnamed: 0,name"])
def test_ids_win_over_the_row_numbers_of_a_data_frame(tmp_path, header):
    rows = "".join(f"{row},{n},{10 * n}\n" for row, n in enumerate(IDS))
    labelled(tmp_path, f"{header},label\n{rows}", files=numbered(range(6)))
    assert members(tmp_path, "cls") == {str(n): 10 * n for n in IDS}


def test_labels_that_repeat_are_not_taken_for_a_few_files(tmp_path):
    labelled(tmp_path, "".join(f"{n},{(n + 1) % 3}\n" for n in range(30)), files=numbered(range(3)))
    assert members(tmp_path, "cls") == {"0": 1, "1": 2, "2": 0}


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("2\n5_o_Clock_Shadow Male Young \n0.png -1  7  1\n1.png  1  8 -1\n", "Male"),
        ("#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n#NOTE: cats first\n0 7 1 1\n1 8 1 1\n", 2),
        ('"file" "breed"\n"1" "0.png" 7\n"2" "1.png" 8\n', "breed"),
        ("0,1\n0.png,7\n1.png,8\n", 2),
    ],
    ids=["celeba", "oxford pets", "r", "pandas without names"],
)
def test_headers_that_do_not_line_up_with_the_rows(tmp_path, table, column):
    labelled(tmp_path, table, "--label-column", column, files=numbered(range(2)))
    assert members(tmp_path, "cls") == {"0": 7, "1": 8}


def test_the_table_of_another_split_is_refused(tmp_path):
    write_files(tmp_path, {"val/1.jpg": "", "t.csv": "train2017/1.jpg,6\ntrain2017/2.jpg,7"})
    done = tool("pack", tmp_path / "val", tmp_path / "out", "--labels", tmp_path / "t.csv", status=2)
    assert "is not the split train" in done.stderr


def test_row_numbers_as_classes_are_refused(tmp_path):
    table = "".join(f"{n + 1} b{n}.png\n" for n in range(20))
    files = {f"b{n}.png": "" for n in range(20)}
    assert "only counts the rows" in labelled(tmp_path, table, files=files, status=2).stderr


def test_each_of_several_texts_is_one_line(tmp_path):
    labelled(
        tmp_path, json.dumps([{"file": "a.jpg", "caption": it} for it in ["A dog. \n", "Two\nlines.\n"]])
    )
    assert members(tmp_path, "txt") == {"img/a": "A dog.\nTwo lines."}


@pytest.mark.parametrize(
    "table",
    [
        "id,file_name,label\n1,0.png,7\n2,1.png,8\n3,2.png,9\n",
        "id,file,label\n0,0.png,7\n1,1.png,8\n2,2.png,9\n",
    ],
)
def test_file_names_win_over_a_counter_beside_them(tmp_path, table):
    labelled(tmp_path, table, files=numbered(range(3)))
    assert members(tmp_path, "cls") == {"0": 7, "1": 8, "2": 9}


def test_a_table_of_all_splits_labels_only_the_one_that_is_packed(tmp_path):
    write_files(
        tmp_path, {"train/1.jpg": "", "train/2.jpg": "", "all.csv": "val/1.jpg,5\ntrain/1.jpg,6\nval/2.jpg,7"}
    )
    tool("pack", tmp_path / "train", tmp_path / "out", "--labels", tmp_path / "all.csv")
    assert members(tmp_path, "cls") == {"1": 6}


CAPTIONS = {
    "gbk": ["一只猫坐在窗台上看着外面的风景", "两只狗在公园里的草地上奔跑"],
    "shift_jis": ["猫が窓のそばに座って外を見ています", "二匹の犬が公園で遊んでいます"],
    "windows-1251": ["Кошка сидит на подоконнике и смотрит в окно", "Две собаки бегут по траве в парке"],
}


@pytest.mark.parametrize("encoding", CAPTIONS)
def test_a_legacy_encoding_is_found_and_shown(tmp_path, encoding):
    one, other = CAPTIONS[encoding]
    table = f"file,caption\na.jpg,{one}\nB.jpg,{other}\n".encode(encoding)
    warnings = labelled(tmp_path, table).stderr
    assert all(part in warnings.lower() for part in (f"taken as {encoding}", one.lower(), "--encoding"))
    assert members(tmp_path, "txt") == {"img/a": one, "img/B": other}
    assert "taken as" not in labelled(tmp_path, table, "--encoding", encoding, "--overwrite").stderr


def test_one_stray_byte_in_utf8_is_pointed_out(tmp_path):
    table = "file,caption\na.jpg,café\n".encode() + b"B.jpg,it\x92s\n"
    assert "is not UTF-8" in labelled(tmp_path, table, "--dry-run").stderr
    assert "not valid UTF-8: line 3" in labelled(tmp_path, table, "--encoding", "utf-8", status=1).stderr


@pytest.mark.parametrize("header", ["file\tlabel\n", "file\ttags\n", ""])
@pytest.mark.parametrize("labels", [["3,10", "3,1"], ["3.10", "3.1"], ["1e5", "2e5"], ["007", "7"]])
def test_labels_stay_as_typed(tmp_path, header, labels):
    flags = ["--literal-labels"] if "," in labels[0] else []
    labelled(tmp_path, f"{header}a.jpg\t{labels[0]}\nB.jpg\t{labels[1]}\n", *flags)
    assert class_names(tmp_path) == {"img/a": labels[0], "img/B": labels[1]}


def test_text_stays_as_typed_and_measurements_are_numbers(tmp_path):
    labelled(tmp_path, "file;caption;score\na.jpg;1e5;0,50\nB.jpg;2,50;1e5\n")
    assert members(tmp_path, "txt") == {"img/a": "1e5", "img/B": "2,50"}
    assert members(tmp_path, "json")["img/a"] == {"file": "a.jpg", "caption": "1e5", "score": 0.5}


SENTENCES = [
    '"No," said she',
    "It is 5, or 6; who knows",
    '"An open quote',
    'that ends here"',
    '"Wholly quoted."',
]


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("delimiter", ["|", "\t", " "])
def test_sentences_are_text_and_keep_their_quotes(tmp_path, delimiter, header):
    texts = {f"c{n}": SENTENCES[n] if n < len(SENTENCES) else f"sentence {n}" for n in range(50)}
    rows = [("id", "sentence")] * header + list(texts.items())
    files = {f"{name}.wav": "" for name in texts}
    labelled(tmp_path, "".join(f"{name}{delimiter}{text}\n" for name, text in rows), files=files)
    assert (members(tmp_path, "txt"), members(tmp_path, "cls")) == (texts, {})


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;|\t")
def test_quotes_that_a_csv_writer_added_are_taken_off(tmp_path, delimiter, quoting):
    texts = {f"c{n}": text for n, text in enumerate([*SENTENCES, "two\nlines", "a|b\tc"])}
    csv.writer(table := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("id", "text"), *texts.items()]
    )
    labelled(tmp_path, table.getvalue(), files={f"{name}.wav": "" for name in texts})
    assert members(tmp_path, "txt") == texts


def test_ljspeech(tmp_path):
    table = 'LJ001-0001|"No," said Dr. X|"No," said Doctor X\nLJ001-0002|in 1455 or so|in fourteen fifty-five or so\n'
    files = {"wavs/LJ001-0001.wav": "", "wavs/LJ001-0002.wav": ""}
    assert "--text-column" in labelled(tmp_path, table, files=files, status=2).stderr
    labelled(tmp_path, table, "--text-column", 3, files=files)
    assert members(tmp_path, "txt")["wavs/LJ001-0001"] == '"No," said Doctor X'


@pytest.mark.parametrize("pattern", ["{}/*/*/*.trans.txt", "*.trans.txt"])
def test_librispeech(tmp_path, pattern):
    texts = {
        "19/198/19-198-0001": "SOME WORDS HERE",
        "19/198/19-198-0002": "IT'S THE NAME OF A LABEL",
        "26/495/26-495-0000": "YES",
    }
    tables = {"19/198/19-198.trans.txt": "19-198-0000 NORTHANGER ABBEY\n", "26/495/26-495.trans.txt": ""}
    for key, text in texts.items():
        tables[f"{key[:-5]}.trans.txt"] += f"{key.split('/')[-1]} {text}\n"
    source = write_files(tmp_path / "files", {f"{key}.flac": "" for key in texts} | tables)
    report = tool_json("pack", source, tmp_path / "out", "--labels", pattern.format(source), cwd=tmp_path)
    assert (members(tmp_path, "txt"), report["samples"], report["rows_without_file"]) == (texts, 3, 1)


def test_each_of_several_tables_labels_its_own_folder(tmp_path):
    tables = {
        "a/metadata.csv": "file_name,label\n0.jpg,1\n1.jpg,2\n",
        "b/metadata.csv": "label,file_name\n3,0.jpg\n",
    }
    source = write_files(tmp_path / "files", {"a/0.jpg": "", "b/0.jpg": "", "b/1.jpg": "", **tables})
    tool("pack", source, tmp_path / "out", "--labels", f"{source}/*/metadata.csv")
    assert members(tmp_path, "cls") == {"a/0": 1, "b/0": 3}
    write_files(source, {"c/metadata.csv": "file_name,size\n0.jpg,4\n"})
    assert (
        "differs from"
        in tool("pack", source, tmp_path / "no", "--labels", f"{source}/*/*.csv", status=1).stderr
    )


def test_names_with_spaces_in_a_list_of_files(tmp_path):
    files = {"x/red car.jpg": "", "x/a.jpg": "", "x/red.jpg": "", "x/my old red car.jpg": ""}
    labelled(
        tmp_path,
        "x/gone away.jpg 4\nx/red car.jpg 0\nx/a.jpg  1\nx/red.jpg 2\nx/my old red car.jpg 3\n",
        files=files,
    )
    assert members(tmp_path, "cls") == {"x/red car": 0, "x/a": 1, "x/red": 2, "x/my old red car": 3}


def test_numbers_between_spaces_are_columns(tmp_path):
    labelled(tmp_path, "a.jpg 1 20 30\nB.jpg 0 21 31\n", "--label-column", 2)
    assert members(tmp_path, "json")["img/B"] == {
        "column1": "B.jpg",
        "column2": 0,
        "column3": 21,
        "column4": 31,
    }
    assert members(tmp_path, "cls") == {"img/a": 1, "img/B": 0}


def test_several_rows_for_one_file_are_all_kept_in_order(tmp_path):
    captions = [f"caption {n}" for n in (4, 1, 3, 1, 2)]
    rows = [f"a.jpg,{caption},cat\n" for caption in captions]
    labelled(tmp_path, "".join(["image,caption,label\n", *rows[:2], "B.jpg,only,dog\n", *rows[2:]]))
    assert members(tmp_path, "txt") == {"img/a": "\n".join(captions), "img/B": "only"}
    assert {key: [row["caption"] for row in it] for key, it in members(tmp_path, "json").items()} == {
        "img/a": captions,
        "img/B": ["only"],
    }
    assert class_names(tmp_path) == {"img/a": "cat", "img/B": "dog"}


def test_rows_that_disagree_give_lists_and_no_single_label(tmp_path):
    done = labelled(tmp_path, "file,label\na.jpg,dog\nB.jpg,dog\na.jpg,cat\n")
    assert "line 2 and line 4 give one file different labels" in done.stderr
    assert (members(tmp_path, "cls.npy"), members(tmp_path, "cls")) == ({"img/a": [1, 0], "img/B": [1]}, {})


def test_a_row_that_is_only_repeated_is_one_row(tmp_path):
    labelled(tmp_path, "file,label\na.jpg,1\nfile,label\na.jpg,1\n")
    assert members(tmp_path, "json") == {"img/a": {"file": "a.jpg", "label": 1}}


def test_a_cell_with_several_labels(tmp_path):
    table = "image,labels\na.jpg,rust scab\nB.jpg,scab\né.jpg,\n"
    assert (
        "--label-separator ' '" in labelled(tmp_path, table.replace("é.jpg,", "é.jpg,rust"), status=2).stderr
    )
    labelled(tmp_path, table, "--label-separator", "space")
    assert members(tmp_path, "cls.npy") == {"img/a": [0, 1], "img/B": [1], "img/é": []}
    assert sl.Dataset(tmp_path / "out").classes == ["rust", "scab"]
    assert load(tmp_path / "out", 3, fields={"y": sl.Array("cls.npy", pad=-1)}).peek()["y"].shape == (3, 2)
    labelled(tmp_path, "a.jpg\t3,10\nB.jpg\t3,1\n", "--label-separator", ",", "--overwrite")
    assert members(tmp_path, "cls.npy") == {"img/a": [3, 10], "img/B": [3, 1]}


def test_nan_in_json_lines_is_kept_and_is_no_label(tmp_path):
    rows = [
        {"file": "a.jpg", "label": 2.0, "score": math.nan},
        {"file": "B.jpg", "label": math.nan, "score": -math.inf},
    ]
    labelled(tmp_path, "\n".join(map(json.dumps, rows)))
    assert members(tmp_path, "cls") == {"img/a": 2}
    assert json.dumps(list(map(members(tmp_path, "json").get, ["img/a", "img/B"]))) == json.dumps(rows)


def test_a_parquet_table(tmp_path):
    columns = {
        "file_name": ["B.jpg", "a.jpg"],
        "label": ["dog", "cat"],
        "caption": ["1e5", None],
        "box": [[1.5], []],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), table := io.BytesIO())
    labelled(tmp_path, table.getvalue())
    assert (class_names(tmp_path), members(tmp_path, "txt")) == (
        {"img/a": "cat", "img/B": "dog"},
        {"img/B": "1e5"},
    )
    assert members(tmp_path, "json")["img/B"]["box"] == [1.5]


@pytest.mark.parametrize("indent", [None, 2])
def test_coco(tmp_path, indent):
    annotations = [
        {"id": 1, "image_id": 2, "category_id": 18, "bbox": [1, 2, 3.5, 4]},
        {"id": 2, "image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1]},
        {"id": 3, "image_id": 2, "category_id": 1, "bbox": [5, 6, 7, 8], "segmentation": [[1, 2]]},
    ]
    coco = {
        "info": {},
        "images": [{"id": id, "file_name": f"{n}.png", "width": 2} for n, id in enumerate([2, 0, 1])],
        "annotations": annotations,
        "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}, {"id": 90, "name": "brush"}],
    }
    labelled(tmp_path, json.dumps(coco, indent=indent), files=numbered(range(3)))
    assert sl.Dataset(tmp_path / "out").classes == ["person", "dog", "brush"]
    assert members(tmp_path, "cls.npy") == {"0": [1, 0], "1": [0], "2": []}
    found = {key: it["annotations"] for key, it in members(tmp_path, "json").items()}
    assert found == {"0": annotations[::2], "1": [annotations[1]], "2": []}

    captions = [{"image_id": 2, "caption": "One."}, {"image_id": 2, "caption": "Two."}]
    labelled(
        tmp_path, json.dumps({"images": coco["images"], "annotations": captions}), "--overwrite", files={}
    )
    assert members(tmp_path, "txt") == {"0": "One.\nTwo."}


def test_every_run_says_how_the_table_was_read(tmp_path):
    source = write_files(tmp_path / "files", PICTURES)
    table = (
        write_files(tmp_path, {"t.csv": "path,size,label\na.jpg,1,cat\nB.jpg,2,\x1b[2J\ngone.jpg,3,cat\n"})
        / "t.csv"
    )
    for flags in (["--dry-run"], []):
        assert tool("pack", source, tmp_path / "out", "--labels", table, *flags).stdout.splitlines()[:8] == [
            f"Read {table} as comma-separated, with a header (UTF-8)",
            '  file: column 1, "path"',
            '  label: column 3, "label", stored as cls',
            '  only in json: "size"',
            "  rows: 2 of 3 match a file",
            '  classes: 2 (0 "\\u{1b}[2J", 1 "cat")',
            '  img/a.jpg <- line 2, class 1 "cat"',
            '  img/B.jpg <- line 3, class 0 "\\u{1b}[2J"',
        ]


def test_flags_overrule_what_would_be_inferred(tmp_path):
    files = {"id.jpg": "", "a.jpg": ""}
    labelled(
        tmp_path, "id:label:x\na:y:z\n", "--no-header", "--delimiter", ":", "--text-column", 2, files=files
    )
    assert members(tmp_path, "txt") == {"id": "label", "a": "y"}
    flags = ["--overwrite", "--label-column", "Kind", "--text-column", "label"]
    labelled(tmp_path, "id,label,Kind\na,one,9\n", *flags, files=files)
    assert (members(tmp_path, "txt"), members(tmp_path, "cls")) == ({"a": "one"}, {"a": 9})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label-column", "kind"], "give one of file, label, or a number from 1 to 2"),
        (["--file-column", "0"], "is no column"),
        (["--delimiter", "ab"], "one ASCII character"),
        (["--encoding", "klingon"], "is not an encoding"),
        (["--array", "label"], "--array is for"),
    ],
)
def test_a_wrong_flag_is_refused(tmp_path, flags, message):
    assert message in labelled(tmp_path, "file,label\na.jpg,1\n", *flags, status=2).stderr


@pytest.mark.parametrize("seed", range(60))
def test_the_join_is_the_naive_one_or_is_refused_as_ambiguous(tmp_path, seed):
    rng = random.Random(seed)
    spell = rng.choice([str, "{:03d}".format, "{:x}".format, "i{}".format])
    ids = [spell(n) for n in rng.sample(range(rng.choice([40, 130])), rng.randint(8, 40))]
    present = [it for it in ids if rng.random() < 0.85] + [spell(200)]
    suffix = rng.choice(["", ".png"])
    id_column = rng.choice(["id", "img_id", "file_name", "specimen"])
    columns = {id_column: [it + suffix for it in ids], "label": [rng.randrange(5) for _ in ids]}
    extras = {"": range(len(ids)), "width": [rng.randrange(50) for _ in ids], "note": ["a, b"] * len(ids)}
    columns |= dict(rng.sample(sorted(extras.items()), rng.randint(0, 3)))
    names = sorted(columns, key=lambda name: rng.random() if name else -1)
    writer = csv.writer(table := io.StringIO(), delimiter=rng.choice(",;\t|"))
    writer.writerows([names, *zip(*map(columns.get, names), strict=True)])
    source = write_files(tmp_path, {f"files/{it}.png": "" for it in present} | {"t.csv": table.getvalue()})

    command = ["pack", source / "files", tmp_path / "out", "--labels", source / "t.csv"]
    done = tool(*command, status=None)
    if done.returncode:
        assert not suffix and {"", "width"} & set(names) and "--file-column" in done.stderr
        tool(*command, "--file-column", id_column)
    assert members(tmp_path, "cls") == {
        it: label for it, label in zip(ids, columns["label"], strict=True) if it in present
    }
