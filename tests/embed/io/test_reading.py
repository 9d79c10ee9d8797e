import csv
import gzip
import io
import json
import random
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from riemtorch.cli import source
from riemtorch.embed import InputError, as_edge_list, dataset_path, read_edges
from riemtorch.embed.io.reading import limits
from tests.support.edge_files import EDGES, TREE, advised, command, named, parse

BODY = "dog,mammal\ncat,mammal\nmammal,animal\nbird,animal\n"
TABS, SPACES = BODY.replace(",", "\t"), BODY.replace(",", " ")
TURNED = "".join(f"{parent},{child}\n" for child, parent in EDGES)
STRAY_QUOTES = "child,parent,note\n" + BODY + 'ox,mammal,"big\nowl,bird,12"\n'
AWKWARD = ["NA", "null", "007", "7", "1e3", "São Paulo", "C#", '5" disk', "o'clock", "Paris, TX", "a;b", "€"]


@pytest.fixture
def write(tmp_path):
    def write(data):
        (tmp_path / "edges").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "edges"

    return write


@st.composite
def saved_files(draw):
    """A tree as {edge: weight}, and the bytes of one way to save it."""
    words = st.text("abzé0_.-", min_size=1, max_size=4)
    names = draw(st.lists(st.sampled_from(AWKWARD) | words, min_size=5, max_size=14, unique=True))
    edges = [(names[i], names[draw(st.integers(0, i - 1))]) for i in range(1, len(names))]
    weighted = draw(st.booleans())
    graph = {edge: draw(st.sampled_from([1, 2, 0.5, 12.25])) if weighted else None for edge in edges}
    rows = [(*edge, weight) for edge, weight in graph.items()]
    rows += draw(st.lists(st.sampled_from(rows), max_size=3))
    rows += [(name, name, 1) for name in draw(st.lists(st.sampled_from(names), max_size=2))]
    delimiter = draw(st.sampled_from("\t,; "))
    mark = "." if delimiter == "," else draw(st.sampled_from(".,"))
    rows = [(c, p, str(weight).replace(".", mark)) for c, p, weight in draw(st.permutations(rows))]
    order = range(2 + weighted)
    if header := draw(st.sampled_from([None, ("id1", "id2"), ("child", "parent"), ("source", "target")])):
        case = draw(st.sampled_from([str.lower, str.upper, str.title]))
        rows.insert(0, [case(title) for title in (*header, "weight")])
        order = draw(st.permutations(order))
    elif delimiter != "\t":  # where most rows hold another delimiter too, the reader may ask which is meant
        assume(2 * sum(bool({",", ";"} & set(row[0] + row[1])) for row in rows) < len(rows) - 1)
    text = io.StringIO()
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([row[i] for i in order] for row in rows)
    lines = text.getvalue().splitlines()
    first, second = lines[:2]
    for extra in draw(
        st.lists(st.sampled_from(["", "  ", delimiter * 2, "# one, two", "#note", "% a remark"]), max_size=3)
    ):
        lines.insert(draw(st.integers(0, len(lines))), extra)
    if delimiter == " " and not header:  # words that stand apart at the top may be a title
        assume(lines[lines.index(first) + 1] == second)
    titles = ["Taxonomy", "The tree of all things"] + ["Things, sorted"] * bool(header)
    lines = draw(st.lists(st.sampled_from(titles), max_size=1)) + lines
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    data = (end.join(lines) + draw(st.sampled_from(["", end]))).encode(encoding)
    if set(graph.values()) == {1}:
        graph = dict.fromkeys(graph)
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    if names[0] in ("NA", "null", "-"):  # a root of this name could mean no parent
        options["nulls"] = False
    return graph, gzip.compress(data) if draw(st.booleans()) else data, options


@settings(max_examples=150)
@given(saved_files(), st.booleans())
def test_every_form_gives_the_same_graph(saved, piped):
    graph, data, options = saved
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        path = Path(folder, "edges")
        path.write_bytes(data)
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        edges = as_edge_list("-" if piped else path, **options)
    assert named(edges) == graph
    assert edges.names == sorted({name for edge in graph for name in edge})
    assert edges.pairs.dtype == np.int32
    assert edges.pairs.tolist() == sorted(edges.pairs.tolist())


@settings(max_examples=100)
@given(
    st.lists(st.text('xy \n\r"#,;\t', max_size=12), min_size=4, max_size=4),
    st.sampled_from("\t,;"),
    st.permutations(range(3)),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_notes_with_line_breaks_are_passed_over(notes, delimiter, order, quoting):
    rows = [("Child\nname", "parent", "note")]
    rows += [(*edge, f"see{note}") for edge, note in zip(EDGES, notes, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "edges"), "w", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
                [row[i] for i in order] for row in rows
            )
        assert read_edges(path) == EDGES


def test_rows_of_several_lines_are_reported_and_keep_the_line_numbers(write):
    data = 'child,parent,note\ndog,mammal,\ncat,mammal,"purrs,\n\n# a lot"\n'
    assert "1 row (of several lines)" in command(write(data))[2]
    with pytest.raises(InputError, match="line 6: a name is missing"):
        command(write(data + ",mammal\n"))


@pytest.mark.parametrize(
    "data",
    [
        "# parent child\n" + TURNED,
        "#Parent,Child\n" + TURNED,
        "Exported,today\nBy,the zoo\n,\nchild,parent\n" + BODY,
        '"Animals\nof the zoo",\n' + BODY,
        '# the "best\n' + BODY + '# of all"\n',
        BODY.replace("cat", '"cat\n"'),
        BODY.replace(",", "|"),
        "% sym unweighted\n% 4 5 5\n" + SPACES,
        "# FromNodeId\tToNodeId\n" + TABS,
        "animal,\n" + BODY,
        "sep=;\n" + BODY.replace(",", ";"),
        "Parent child relations\n" + BODY,
        '"# a comment, saved by a spreadsheet",\n' + BODY + '"# one, more",\n',
        "# licence\n" * 3000 + BODY,
        BODY.replace(",", " , ").replace("\n", ",\n"),
        BODY.replace(",", ",\t"),
        BODY.replace(",", "     "),
        "".join(f'"{child}" \t{parent} \n' for child, parent in EDGES),
        ",child,parent,note\n" + "".join(f"{i},{c},{p},{'x' * i}\n" for i, (c, p) in enumerate(EDGES)),
        "child,parent,note\n" + BODY.replace("\n", ",see\tabove\n"),
        "id,parent_id\nanimal,\n" + BODY,
        "\ufeffchild,parent\n" + BODY.replace("bird", "\ufeffchild,parent\nbird"),
        ("\ufeff" + BODY).encode("utf-16-be"),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_more_forms(write, data):
    assert read_edges(write(data)) == EDGES


@pytest.mark.parametrize(
    "name", [*AWKWARD, "#hashtag", "#big cat", "%C3%85", "#", '"Big" Ben', "No. # 5", "a\u2028b", "a\\b"]
)
@pytest.mark.parametrize("row", [0, 4])
def test_names_stay_as_typed(write, name, row):
    edges = [*EDGES[:row], (name, "animal"), *EDGES[row:], ("last", name)]
    assert read_edges(write("".join(f"{child}\t{parent}\n" for child, parent in edges))) == edges


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("node2,node1\nnode3,node1\n", [("node2", "node1"), ("node3", "node1")]),
        ("a\tb", [("a", "b")]),
        ("#a,#b\n#c,#b\n", [("#a", "#b"), ("#c", "#b")]),
        ("sea lion,big cat\n", [("sea lion", "big cat")]),
        ("a,b\nc,d\ne,f\ng,h\n", [("a", "b"), ("c", "d"), ("e", "f"), ("g", "h")]),
        ("child,parent,1\nx,parent,2\n", [("child", "parent"), ("x", "parent")]),
        ('a, "b\tr\nc\tr\nd\tr\n5"\tr\n', [('a, "b', "r"), ("c", "r"), ("d", "r"), ('5"', "r")]),
        ("a,b\nb,b\na,b\n", [("a", "b"), ("b", "b"), ("a", "b")]),
        ("e\u0301,r\nx,\xe9\no\u0301,r\n", [("\xe9", "r"), ("x", "\xe9"), ("o\u0301", "r")]),
    ],
)
def test_edges_are_not_taken_for_anything_else(write, text, edges):
    assert read_edges(write(text)) == edges


@pytest.mark.parametrize(
    ("data", "line", "flag", "edges"),
    [
        ("Tier,Gattung\n" + BODY, 1, "--header", EDGES),
        ("0,1\n" + BODY, 1, "--header", EDGES),
        ("Tier,Gattung,Gewicht\n" + BODY.replace("\n", ",1\n"), 1, "--header", EDGES),
        ("Kind,Eltern\n1,2\n3,4\n", 1, "--header", [("1", "2"), ("3", "4")]),
        ("V1,V2\nn1,n2\nn3,n2\n", 1, "--header", [("n1", "n2"), ("n3", "n2")]),
        ("oak,tree\n" + BODY, 1, "--no-header", [("oak", "tree"), *EDGES]),
        ("target\tsource\nx\ttarget\n", 1, "--no-header", [("target", "source"), ("x", "target")]),
        ("Animals, 2024\n" + BODY, 1, "--skip-rows 1", EDGES),
        ("animal taxonomy\n\n" + SPACES, 1, "--skip-rows 1", EDGES),
        ("sea lion mammal\n" + TABS, 1, "--skip-rows 1", EDGES),
        ("fish,animal\nchild,parent\n" + BODY, 1, "--skip-rows 1", EDGES),
        (BODY + "subclass,class\nx,y\n", 2, "--no-header", [*EDGES, ("subclass", "class"), ("x", "y")]),
        ("#made by me, today\n" + BODY, 1, "--comments", EDGES),
        (BODY + "#dog,animal\n", 5, "--comments", EDGES),
        (BODY + "#tag,topic\n", 5, "--no-comments", [*EDGES, ("#tag", "topic")]),
        (BODY + "ox,mammal # big\n", 5, "--no-comments", [*EDGES, ("ox", "mammal # big")]),
        (TABS + '"ox\tmammal\n', 5, "--no-quotes", [*EDGES, ('"ox', "mammal")]),
        (TABS + '"ox\tmammal\n5"\tbird\n', 5, "--no-quotes", [*EDGES, ('"ox', "mammal"), ('5"', "bird")]),
        ('"ox,mammal\nowl,bird"\n' + BODY, 1, "--no-quotes", [('"ox', "mammal"), ("owl", 'bird"'), *EDGES]),
        (STRAY_QUOTES, 6, "--no-quotes", [*EDGES, ("ox", "mammal"), ("owl", "bird")]),
        (STRAY_QUOTES, 6, "--quotes", [*EDGES, ("ox", "mammal")]),
        ("a,b;c\nd,e;c\n", 1, "--delimiter semicolon", [("a,b", "c"), ("d,e", "c")]),
        ("a b\nf(x,y) a\ng(x,y) a\n", 2, "--delimiter space", [("a", "b"), ("f(x,y)", "a"), ("g(x,y)", "a")]),
        (BODY.replace(",", ":"), 1, "--delimiter :", EDGES),
        (BODY + "% of all,animal\n", 5, "--no-comments", [*EDGES, ("% of all", "animal")]),
        (BODY.replace(",", ",is a,"), 1, "--columns 1,3", EDGES),
        ("Up,Is,Down\n" + TURNED.replace(",", ",has,"), 1, "--columns down,up", EDGES),
        (TURNED, 4, "--parent-first", EDGES),
        ("source,target\n" + TURNED, 5, "--parent-first", EDGES),
        ("target,source\n" + BODY, 5, "--child-first", EDGES),
        (TURNED, 4, "--child-first", [edge[::-1] for edge in EDGES]),
        (BODY + "animal,NA\n", 5, "--nulls", EDGES),
        (BODY + "animal,NA\n", 5, "--no-nulls", [*EDGES, ("animal", "NA")]),
        ("id parent note\na  r\nb  r  x\nc  r  y\n", 2, "--delimiter space", [(c, "r") for c in "abc"]),
        ("label,name,parent\nr,r,\nA,a,r\nB,b,r\n", 1, "--columns 2,3", [("a", "r"), ("b", "r")]),
        ("a;r;1,234\n", 1, "--decimal comma", [("a", "r")]),
        ("a,r,1\na,r,2\n", 2, "--duplicates max", [("a", "r")]),
        (BODY.encode("utf-16-le"), 1, "--encoding utf-16-le", EDGES),
    ],
)
def test_a_doubt_names_its_line_and_the_flag_that_settles_it(write, data, line, flag, edges):
    with pytest.raises(InputError, match=f"line {line}[: ]") as error:
        command(write(data))
    assert flag.split()[0] in str(error.value)
    assert set(named(command(write(data), *flag.split())[0])) == set(edges)


@pytest.mark.parametrize(
    ("data", "message"),
    [("0,1\n0,1\n2,1\n", "repeats the header"), ("u,v\nsubclass,class\nx,class\n", "looks like the header")],
)
def test_the_header_flag_drops_no_edge_that_resembles_a_header(write, data, message):
    with pytest.raises(InputError, match=f"line 2: this {message}"):
        as_edge_list(write(data), header=True)
    assert len(as_edge_list(write(data), skip_rows=1, header=False).pairs) == 2


LONG = "".join(f"n{i},root\n" for i in range(30))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no edges"),
        ("child,parent\n", "no edges"),
        ("a\tb\nc,d\n", "line 2: the parent is missing"),
        ("a,b,2\n" + BODY, "line 1: expected 2 columns"),
        (BODY + "Paris, TX,city\n", "line 5: expected 2 columns"),
        (BODY + '"sea\nlion",mammal\n', "line 5: a quote .* does not close"),
        (BODY + 'ox,"mammal\n' + LONG * 400 + 'x"\n', "line 5: a quote .* does not close"),
        (BODY + ",animal\n", "line 5: a name is missing"),
        ("child,parent\n" + BODY + "ox;mammal\n", "line 6: the parent is missing"),
        ("oak,tree\nash,tree\nchild,parent\n" + BODY, "line 2: .* above the table"),
        (LONG + "child,parent\n" + LONG, "line 31: .* column titles"),
        ("child,parent,weight\na,r,1\nb,r,1,5\n", "line 3: expected 3 columns"),
        ("child,parent,weight\na,r,1\nTotal,,1\n", "line 3: the parent is missing"),
        (BODY + "x" * 70_000 + "\n" + BODY, "line 5: longer"),
        ("id parent name\n1         top\n2  1      b\n3  1      c\n", "line 2: .* which cell"),
        ("parent,child\n" + TURNED + "dog,NULL\ncat,NULL\n", "line 6: NULL is the child"),
        ("a,r,1\nb,r,\nc,r,2\n", "line 2: the weight is missing"),
        ("a;r;1,5\nb;r;1.234\n", "line 2: the weight '1.234'"),
        *((f"a,r,1\nb,r,{weight}\n", "line 2: the weight") for weight in ["-1", "nan", "inf", "n/a"]),
        ("é,r\n".encode() + "ü,r\n".encode("cp1252"), "cannot be decoded.*--encoding"),
        (BODY.encode("utf-16")[:-1], "cannot be decoded"),
        (gzip.compress(BODY.encode(), mtime=0)[:-6], "damaged gzip"),
        (b"PK\3\4\0\0", "xlsx"),
        (BODY + "x" * 1001 + ",animal\n", "line 5: a name is longer"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_broken_files(write, data, message):
    with pytest.raises(InputError, match=message):
        as_edge_list(write(data))


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "::"}, {"columns": "1"}, {"columns": "1,5"}, {"encoding": "hex"}, {"skip_rows": -1}],
    ids=str,
)
def test_bad_options(write, options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        as_edge_list(write(BODY), **options)


@pytest.mark.parametrize(
    ("unit", "pack", "message"),
    [(b"a", bytes, "line 1: longer"), (b"a\tb\n", gzip.compress, "expands"), (b"\0", bytes, "NUL")],
)
def test_a_bomb_is_refused_before_memory_is_spent(write, unit, pack, message):
    path = write(pack(unit * 1_000_000) * 20)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            as_edge_list(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("limit", "size"), [("MOST_NODES", 5), ("MOST_EDGES", 4), ("MOST_BYTES", len(BODY)), ("LONGEST_LINE", 13)]
)
def test_limits_are_exact(write, monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, size)
    assert read_edges(write(BODY)) == EDGES
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(InputError, match="limit"):
        read_edges(write(BODY))


def hierarchy(kind):
    pick = random.Random(0)
    if kind == "wordnet":
        return read_edges(dataset_path("mammals"))
    if kind == "dag":
        return [(i, pick.randrange(i)) for i in range(3, 300) for _ in range(3)]
    size = 300 if kind == "tree" else 4
    parents = {i: pick.randrange(i - i % size, i) for i in range(300) if i % size}
    edges = list(parents.items())
    if kind == "closure":
        for child, parent in edges:  # which grow as they are walked
            edges += [(child, parents[parent])] if parent in parents else []
    return edges


@pytest.mark.parametrize("kind", ["wordnet", "dag", "tree", "forest", "closure"])
def test_a_hierarchy_is_refused_only_upside_down(write, kind):
    edges = hierarchy(kind)
    expected = {(str(child), str(parent)) for child, parent in edges}
    assert set(named(as_edge_list(write("".join(f"{c},{p}\n" for c, p in edges))))) == expected
    turned = "".join(f"{p},{c}\n" for c, p in edges)
    with pytest.raises(InputError, match="looks reversed"):
        as_edge_list(write(turned))
    assert set(named(as_edge_list(write(turned), parent_first=True))) == expected
    assert len(as_edge_list(write(turned), undirected=True).pairs) == len(expected)
    assert len(as_edge_list(write("child,parent\n" + turned)).pairs) == len(expected)


def test_chains_stars_and_random_orders_pass(write):
    pick = random.Random(0)
    chain, star = [(i + 1, i) for i in range(50)], [(i, 0) for i in range(1, 50)]
    dags = [[sorted(pick.sample(range(60), 2)) for _ in range(120)] for _ in range(50)]
    for edges in [chain, chain[::-1], star, [(1, 2), (1, 3)], *dags]:
        read = as_edge_list(write("".join(f"{c} {p}\n" for c, p in edges)))
        assert set(named(read)) == {(str(c), str(p)) for c, p in edges}


def rows(form, top=""):
    return top + "".join(form.format(c=child, p=parent) + "\n" for child, parent in TREE)


@pytest.mark.parametrize(
    "data",
    [
        rows("{c},{p},topic {c}", "Unique ID,Parent ID,Name\n"),
        rows("topic {c},{c},{p}", "name,id,parent_id\n"),
        rows("{c},{c},{p}", ",id,parent_id\n"),
        rows("{c};{p};x", "SKU;Parent SKU;Label\n"),
        rows("{c},n{c},{p},n{p}", "id,name,parent_id,parent_name\n"),
        rows("{c},n{c},{p},n{p}", "id,name,parent_id,parent_name\n--,--\n"),
        rows("{c},{p}.0", "id,parent_id\n1,\n"),
        rows("{c},{p}.0"),
        rows("{c}\t{p}\tt\t", "id\tparent\tname\t\n1\t\troot\t\n") + "30\t10\tt\tnote\n",
        rows("{c} {p} t{c}", "id parent name\n1  top\n"),
        rows("{c} t{c} {p}", "id name parent\n").replace(" t7 ", "  "),
        rows("| {c} | {p} |", "| child | parent |\n|---|:--|\n"),
        rows("{c:<4}{p}", "id  parent_id\n--  ---------\n1\n"),
        rows("{c} {p} {{}}"),
        rows("{c},{p},{{'colour': 'dark, red', 'weight': 1}}"),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_exports_of_one_tree(write, data):
    edges = as_edge_list(write(data))
    assert named(edges) == dict.fromkeys(TREE)
    assert len(edges.names) == 30


@pytest.mark.parametrize(
    "data",
    [
        rows("{c}\t_hypernym\t{p}"),
        rows("{p}\thas\t{c}"),
        rows("{c},topic {c},{p}"),
        rows("{c},{p},topic {c}"),
        rows("{c} {p} 1 1230000{c}"),
        rows("{c}\t{p}", "30\t29\n"),
        rows("{c} {p}", "29 30\n"),
        rows("{c},{p}", "Kind,Eltern\n"),
        rows("{c},{p},n/a", "child,parent,weight\n"),
        rows("{c},{p}", "child,parent\n") + "2,1,see above\n",
        rows("{c} > {p}"),
        rows("{c},Ann {c},{p}", "employee_id,name,manager_id\n1,Boss,\n"),
        rows("{c},{c},{p}", ",0,1\n"),
        rows("{p},{c},{p}", ",V1,V2\n"),
        rows('"r{c}" {c} {p}', '"id" "parent"\n"r1" 1 NA\n'),
        rows('"{c}"\t{c}\t{p}', '"id"\t"parent"\n'),
        rows("{c} {c} {p} t", " id parent_id name\n"),
        rows("{c},is a,{p}", "head,relation,tail\n"),
        rows("{c} {p}\t1\t1230000{c}"),
        rows('"{c}" {c} {p}', '"from" "to"\n').replace('\n"', '\n"r'),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_the_first_advice_gives_the_tree(write, data):
    path = write(data)
    assert named(command(path, *advised(path)[0])[0]) == dict.fromkeys(TREE)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(rows('Z{c},"about {c}"'), "one child"), (rows("{c},{p}") + "31,1.0\n", r"1\.0 stands beside 1")],
)
def test_an_implausible_graph_is_shown_and_can_be_confirmed(write, data, cause):
    path, pairs = write(data), {tuple(row) for row in csv.reader(data.splitlines())}
    with pytest.raises(InputError, match=f"read as 'Z?2' under .*{cause}"):
        as_edge_list(path)
    assert set(named(command(path, *advised(path)[-1])[0])) == pairs
    assert set(named(as_edge_list(path, part=True))) == pairs


@pytest.mark.parametrize("form", ["{c}\t@\t{p}", "{c},{p},@", "@;{c};{p}", "{c} @ {p} ."])
def test_a_relation_picks_its_triples(write, form):
    path = write(rows(form.replace("@", "is_a")) + form.format(c=7, p=9).replace("@", "likes"))
    flags = next(flag for flag in advised(path) if flag[0] == "--relation")
    assert named(command(path, *flags)[0]) == dict.fromkeys(TREE)
    assert read_edges(path, relation="likes") == [("7", "9")]
    assert ["--relation", "is_a"] in advised(path, "--relation", "isa")


@pytest.mark.parametrize("word", ["NULL", r"\N", "NA", "None", "nan"])
@pytest.mark.parametrize("top", ["id,parent_id\n1,@\n99,@\n@,@\n", "1,@\n99,@\n"])
@pytest.mark.parametrize("form", ["{c},{p}", "{c},{p}.0"])
def test_a_null_among_ids_is_no_parent(write, word, top, form):
    edges, _, said = command(write(rows(form, top.replace("@", word))))
    assert set(named(edges)) == set(TREE)
    assert set(edges.names) == {*map(str, range(1, 31)), "99"}
    assert f"took {word} for no parent" in said


def test_na_with_a_row_of_its_own_is_a_name(write):
    assert read_edges(write("US,NA\nNA,world\nworld,NULL\n")) == [("US", "NA"), ("NA", "world")]
    assert read_edges(write("US,NA\nNA,NULL\nCA,NA\n")) == [("US", "NA"), ("CA", "NA")]
    assert read_edges(write("US,NA\nCA,NA\n"), part=True) == [("US", "NA"), ("CA", "NA")]


def test_nodes_without_edges_stay(write):
    for data in [rows("{c},{p}", "id,parent_id\n1,\n99,\n"), rows("{c},{p}") + "99,99\n"]:
        edges = as_edge_list(write(data))
        assert set(named(edges)) == set(TREE)
        assert "99" in edges.names


@pytest.mark.parametrize(("name", "encoding"), [("кошка", "cp1251"), ("kůň", "cp1250"), ("猫", "cp932")])
def test_other_encodings_are_never_guessed(write, name, encoding):
    path = write(f"{BODY}{name},mammal\n".encode(encoding))
    with pytest.raises(InputError, match=f"--encoding.*{encoding}"):
        read_edges(path)
    assert read_edges(path, encoding=encoding) == [*EDGES, (name, "mammal")]


def test_the_command_says_what_it_read(write):
    text = "Zoo\n# by me\nParent;Child;Weight;Note\nr;é;1,5\nr;é;1,5\nr;r;1\nr;#b;2\nr;c;0\n"
    edges, facts, said = command(write(gzip.compress(text.encode("cp1252"))), "--encoding", "cp1252")
    assert named(edges) == {("#b", "r"): 2, ("é", "r"): 1.5}
    assert json.loads(json.dumps(facts)) == facts
    assert said == (
        f"{facts['source']}: gzip, CP1252, semicolon-separated, header on line 3, child in column 2, "
        "parent in 1, weight in 3 (decimal comma); skipped 1 title line ('Zoo'), "
        "1 column ('Note'; see --columns), 1 comment line\n"
        "read 4 nodes and 2 edges, weighted; dropped 1 duplicate, 1 self-loop, 1 zero-weight edge"
    )
    assert "kept 1 edge (from a line that starts with #" in command(write(BODY + "#ox,mammal\n"))[2]

    assert "'Mammal' and 'mammal' are different" in command(write(BODY + "ox,Mammal\n"))[2]
    assert "82,115 nodes and 84,427 edges" in command("--dataset", "nouns")[2]


def test_the_command_knows_its_input():
    options = [parse("a.csv"), parse("-"), parse("--dataset", "mammals"), parse(required=False)]
    assert list(map(source.path, options)) == [Path("a.csv"), None, dataset_path("mammals"), None]
    assert list(map(source.given, options)) == [True, True, True, False]


LEVELS = 'Home,Kitchen,"Pots, pans"\nHome,Kitchen,Knives\nHome,Bath,Towels\nToys,Games,Chess\nToys,Games,Go\n'


@pytest.mark.parametrize("top", ["", "Category,Subcategory,Item\n", "Shop export\nLevel 1,Level 2,Level 3\n"])
def test_a_column_for_each_level_is_read_by_following_the_advice(write, top):
    path = write(top + LEVELS)
    as_paths, *others = advised(path)
    edges = named(command(path, *as_paths, *others[0], *others[1] * bool(top))[0])
    assert len(edges) == 8
    assert {("Home,Kitchen,Pots, pans", "Home,Kitchen"), ("Toys,Games", "Toys")} <= edges.keys()
    assert ("Kitchen", "Home") in named(command(path, *others[-1])[0])


def test_two_levels_beside_an_unread_column_are_remarked_on(write):
    said = command(write("Category,Subcategory,Product\n" + LEVELS))[2]
    assert "only two levels (pass --input-format paths --delimiter comma --skip-rows 1" in said
    table = write("id,name,parent_id\n1,animal,\n2,mammal,1\n3,dog,2\n4,cat,2\n")
    assert "only two levels (check the columns" in command(table, "--columns", "name,parent_id")[2]
    assert "two levels" not in command(table)[2]
