import errno
import gzip
import os
import subprocess
import sys
import zipfile

import networkx as nx
import openpyxl
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from riemtorch.embed import InputError, as_edge_list, read_edges
from riemtorch.embed.io.files import check_output, replacing
from riemtorch.embed.io.reading import limits
from tests.support.edge_files import EDGES, TREE, advised, command, named

WEIGHTED = {edge: 0.5 * int(edge[0]) for edge in TREE}
BANNER = "%%MatrixMarket matrix coordinate "


def graph(kind=nx.DiGraph):
    return kind([(*edge, {"weight": weight}) for edge, weight in WEIGHTED.items()])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_matrix(graph, path):
    matrix = nx.to_scipy_sparse_array(graph, [str(node) for node in range(1, 31)])
    mmwrite(path, sparse.coo_matrix(matrix), symmetry="general" if graph.is_directed() else "symmetric")


WRITERS = {
    "a.mtx": write_matrix,
    "a.GraphML": nx.write_graphml,
    "a.gml.gz": nx.write_gml,
    "a.edges": nx.write_edgelist,
}


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", WRITERS)
def test_graph_files_keep_their_weights_and_direction(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](graph(), path)
    assert named(as_edge_list(path)) == WEIGHTED
    WRITERS[name](graph().reverse(), path)
    assert named(command(path, *advised(path)[0])[0]) == WEIGHTED
    WRITERS[name](graph(nx.Graph), path)
    edges = as_edge_list(path, undirected=True, duplicates="sum")
    assert named(edges) == {tuple(sorted(edge)): weight for edge, weight in WEIGHTED.items()}
    assert ["--undirected"] in advised(path)


def test_a_matrix_with_negative_entries_is_read_by_its_advice(write):
    path = write("a.mtx", BANNER + "real general\n% a remark\n4 4 2\n2 1 -1\n3 1 4")
    edges = command(path, *advised(path)[0])[0]
    assert (named(edges), edges.names) == ({("2", "1"): None, ("3", "1"): None}, ["1", "2", "3", "4"])


def test_gml_may_repeat_edges_and_labels(write):
    text = (
        'graph [ directed 1 node [ id 0 label "é" ] node [ id 1 label "%s" ] '
        + "edge [ source 0 target 1 ] " * 2
    )
    assert list(named(as_edge_list(write("a.gml", text % "r" + "]")))) == [("é", "r")]
    assert list(named(as_edge_list(write("a.gml", text % "é" + "]")))) == [("0", "1")]


def test_obo(write):
    path = write(
        "a.obo",
        'format-version: 1.4\n\n[Term]\nid: X:1\n[Term]\nis_a: X:1 {source="a"} ! one\nid: X:2\n'
        "relationship: part_of X:3 ! three\n\n[Term]\nid: X:9\nis_a: X:1\nis_obsolete: true\n\n"
        "[Typedef]\nid: part_of\nis_a: overlaps\n\n[Term]\nid: X:3\nis_a: X:1\nis_a: X:2",
    )
    assert read_edges(path) == [("X:2", "X:1"), ("X:3", "X:1"), ("X:3", "X:2")]
    assert as_edge_list(path).names == ["X:1", "X:2", "X:3"]
    assert "skipped 1 obsolete term, 1 link" in command(path)[2]
    assert read_edges(path, relation="part_of") == [("X:2", "X:3")]


def test_newick(write):
    path = write("a.nwk", "[&R] (('it''s (a)':1,b[&x=1,y]:2)90:3,\n (c_d: 4e-1,e:0)90:[&z]5)top;\n")
    lengths = {("90_2", "top"): 3, ("it's (a)", "90_2"): 1, ("b", "90_2"): 2, ("90_5", "top"): 5}
    lengths |= {("c_d", "90_5"): 0.4, ("e", "90_5"): 0.4}
    assert named(as_edge_list(path, lengths=True)) == lengths
    assert named(as_edge_list(path)) == dict.fromkeys(lengths)
    assert as_edge_list(write("a.nwk", "(Homo sapiens,Pan)7;")).names == ["7", "Homo sapiens", "Pan"]
    deep = "(" * 3000 + "x" + "".join(f",n{level})" for level in range(3000)) + ";"
    assert len(as_edge_list(write("a.tre", deep)).pairs) == 6000


@pytest.mark.parametrize(
    "text",
    [
        "Art\nArt > Pens, Inks\nArt > Pens, Inks > Other\nArt > Other\n",
        "# version 2\n1 - Art\n7 - Art > Pens, Inks\n30 - Art > Pens, Inks > Other\n4 - Art > Other\n",
        '5,"Art > Pens, Inks > Other"\n2,Art > Other\n',
        '"Art>Pens, Inks>Other",\nArt>Other,\n',
    ],
)
def test_a_node_of_a_path_list_is_its_whole_path(write, text):
    pens = "Art > Pens, Inks"
    edges = [(pens, "Art"), (f"{pens} > Other", pens), ("Art > Other", "Art")]
    assert named(as_edge_list(write("a.txt", text))) == dict.fromkeys(edges)
    table = "".join(f"{child}\t{parent}\n" for child, parent in edges)
    assert read_edges(write("a.txt", table)) == edges


def test_path_lists_with_a_title_or_another_separator(write):
    path = write("a.txt", "Category\na > b\na > c\n")
    assert command(path, *advised(path)[0])[0].names == ["a", "a > b", "a > c"]
    assert read_edges(write("a.txt", "a/b/c\n"), input_format="paths", delimiter="/") == [
        ("a/b/c", "a/b"),
        ("a/b", "a"),
    ]


def test_a_workbook_is_read_like_any_table(tmp_path):
    rows = [
        ["Zoo"],
        [],
        ["Parent", "Child", "Note"],
        [None, 1],
        *([float(p), int(c), 'a\n"b'] for c, p in TREE),
    ]
    assert read_edges(workbook(tmp_path / "a.xlsx", Tree=rows)) == TREE
    path = workbook(tmp_path / "a.xlsx", Animals=EDGES, Tree=rows)
    assert [list(named(command(path, *flags)[0])) for flags in advised(path)] == [sorted(EDGES), sorted(TREE)]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", Animals=EDGES)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"openpyxl.*riemtorch\[formats\]"):
        as_edge_list(path)


def test_networkx_graphs_and_data_frames():
    assert named(as_edge_list(graph())) == WEIGHTED
    assert named(as_edge_list(graph(nx.MultiDiGraph).reverse(), parent_first=True)) == WEIGHTED
    assert named(as_edge_list(nx.to_pandas_edgelist(graph()))) == WEIGHTED
    assert set(named(as_edge_list(pd.DataFrame(EDGES)))) == set(EDGES)
    frame = pd.DataFrame({"up": [None, *(int(p) for _, p in TREE)], "id": range(1, 31)})
    for table in (frame, frame.convert_dtypes(), frame.set_index("id")):
        assert set(named(as_edge_list(table, columns=["id", "up"]))) == set(TREE)
    with pytest.raises(InputError, match="same text"):
        as_edge_list(nx.DiGraph([(1, "1")]))


@pytest.mark.parametrize(
    ("edges", "labels"),
    [
        ([(0, 1), (2, 1), (3, 1), (1, 4)], None),
        ([(0, 1), (2, 3), (4, 3)], None),
        ([("a", "b"), ("c", "b")], ["a", "b"]),
        ([("subclass", "class"), ("class", "concept"), ("term", "concept")], ["u", "v"]),
        ([("dog", "animal"), ("cat", "animal"), ("subclass", "class")], ["u", "v"]),
    ],
)
def test_no_row_of_a_data_frame_is_taken_for_its_header(edges, labels):
    assert named(as_edge_list(pd.DataFrame(edges, columns=labels))) == named(as_edge_list(edges))


@pytest.mark.parametrize("first", [1, 10**14])
def test_pandas_ids_with_gaps_join_even_if_only_roots_are_parents(tmp_path, first):
    frame = pd.DataFrame({"id": range(first, first + 5), "parent_id": [None, None, first, first, first + 1]})
    frame.to_csv(tmp_path / "edges.csv", index=False)
    expected = {(str(first + child), str(first + parent)) for child, parent in [(2, 0), (3, 0), (4, 1)]}
    for edges in map(as_edge_list, (frame, tmp_path / "edges.csv")):
        assert set(named(edges)) == expected and len(edges.names) == 5


@pytest.mark.parametrize("first", [2**53 + 1, 1_234_567_890_123_456_789])
def test_ids_that_pandas_has_rounded_are_refused(tmp_path, first):
    ids, parents = [first, first + 10**6, first + 10**7], [None, first, first + 10**6]
    frame = pd.DataFrame({"id": ids, "parent_id": parents})
    frame.to_csv(tmp_path / "edges.csv", index=False)
    for source in (frame, tmp_path / "edges.csv"):
        with pytest.raises(InputError, match=f"line 3: .* the id {first}, rounded"):
            as_edge_list(source, columns="id,parent_id")
    frame["parent_id"] = pd.array(parents, dtype="Int64")
    assert as_edge_list(frame).names == list(map(str, ids))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", BANNER + "pattern general\n2 3 1\n1 2\n", "square"),
        ("a.mtx", BANNER + "pattern general\n3 3 2\n1 2\n", "Matrix Market"),
        ("a.mtx", BANNER + "pattern general\n3 3 1\n1 9\n", "Matrix Market"),
        ("a.mtx", BANNER + "pattern general\n2000000000 2000000000 1\n1 2\n", "limit"),
        ("a.mtx", BANNER + "pattern general\n9 9 2000000000\n1 2\n", "limit"),
        ("a.graphml", "<graphml", "GraphML"),
        ("a.graphml", '<!DOCTYPE graphml [<!ENTITY a "b">]><graphml>&a;</graphml>', "entity 'a'"),
        ("a.gml", "graph [ " + "a [ " * 5000, "GML"),
        ("a.xlsx", "a,b\n", "xlsx"),
        ("a.obo", "a,b\n", "no edges"),
        ("a.json", '[{"id":1,"parent":2}]', "not read"),
        ("a.nwk", "((a,b);", "out of place"),
        ("a.nwk", "((a,b)", "does not close"),
        ("a.nwk", "(a,b);(a,c);", "more than one tree"),
        ("a.nwk", "(a:x,b);", "Newick"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_broken_files(write, name, text, message):
    with pytest.raises(InputError, match=message):
        as_edge_list(write(name, text))


@pytest.mark.parametrize(
    ("member", "message"),
    [('<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entity"), (" " * 11_000_000, "expands")],
    ids=["entity", "bomb"],
)
def test_a_workbook_is_checked_before_it_is_parsed(tmp_path, member, message):
    path = workbook(tmp_path / "a.xlsx", Animals=EDGES)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", member)
    with pytest.raises(InputError, match=message):
        as_edge_list(path)


@pytest.mark.parametrize(("limit", "size"), [("MOST_NODES", 4), ("MOST_EDGES", 3), ("MOST_BYTES", 9)])
def test_limits_hold_for_every_format(tmp_path, write, monkeypatch, limit, size):
    for name, writer in WRITERS.items():
        writer(graph(), tmp_path / name)
    workbook(tmp_path / "a.xlsx", Animals=EDGES)
    write("a.obo", "".join(f"[Term]\nid: {child}\nis_a: {parent}\n" for child, parent in EDGES))
    write("a.txt", "a > b > c > d > e > f\n")
    (tmp_path / "a.nwk.gz").write_bytes(gzip.compress(b"((a,b),(c,d));"))
    assert all(read_edges(path) for path in tmp_path.iterdir())
    monkeypatch.setattr(limits, limit, size)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="limit"):
            as_edge_list(path)


def test_an_option_that_would_be_ignored_is_refused(write):
    with pytest.raises(InputError, match="--delimiter does not apply"):
        as_edge_list(write("a.nwk", "(a,b);"), delimiter=",")


def test_a_full_disk_names_the_file_and_keeps_the_old_one(write, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write("model.npz", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.npz"), replacing(path) as file:
        file.write(b"new")
    assert [left.read_text() for left in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
def test_a_partial_file_is_removed_once_its_run_is_dead(tmp_path):
    draft, other = tmp_path / f".{'0a' * 16}.partial", tmp_path / ".mine.partial"
    other.touch()
    hold = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, draft], stdin=-1, stdout=-1) as run:
        run.stdout.readline()
        check_output(tmp_path / "a")
        assert draft.exists()
        run.kill()
    with replacing(tmp_path / "a") as file:
        check_output(tmp_path / "b")  # which leaves the draft of a running write alone
        file.write(b"whole")
    assert sorted(tmp_path.iterdir()) == [other, tmp_path / "a"]
