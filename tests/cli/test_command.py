import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from riemtorch import __version__, cli, embed
from riemtorch.cli import arguments as cli_arguments
from riemtorch.embed.export import COORDINATES, FORMATS
from riemtorch.embed.graphs.graph import HOLDOUT_SOURCES
from riemtorch.embed.io.reading.options import CHOICES as reading_choices
from riemtorch.embed.plot import LABELS, MAX_NODES
from tests.support.hierarchies import brute_force_score, random_edges, write_edges


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(capsys, *arguments):
    assert cli.main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("dim", "worst_rank", "least_map"),
    [
        pytest.param(2, 1.26, 0.93, marks=pytest.mark.slow),
        (5, 1.26, 0.95),
        pytest.param(10, 1.1, 0.98, marks=pytest.mark.slow),
    ],
)
def test_the_mammals(tmp_path, capsys, dim, worst_rank, least_map):
    assert cli.main(["embed", "--dataset", "mammals", "--dim", str(dim)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.npz"]
    with np.load("model.npz", allow_pickle=False) as stored:
        assert (stored["manifold"], stored["format_version"]) == ("lorentz", 1)
        assert stored["points"].shape == (1182, dim + 1)
    graph, model = embed.Graph(embed.dataset_path("mammals")), embed.Embedding.load("model.npz")
    assert model.names == graph.names
    mean_rank, precision = brute_force_score(model, graph.targets)
    assert mean_rank <= worst_rank
    assert precision >= least_map
    printed = capsys.readouterr()
    assert f"\nmean rank {mean_rank:.3f}, MAP {precision:.4f}" in printed.out
    assert "6,542 edges in the closure\nthe start alone: mean rank" in printed.out
    assert "100%" in printed.err


def test_the_nouns_are_bundled():
    graph = embed.Graph(embed.dataset_path("nouns"))
    assert (len(graph), graph.targets.nnz) == (82_115, 743_241)


@pytest.mark.parametrize("flags", [[], ["--no-closure"], ["--undirected"]], ids=str)
@pytest.mark.parametrize("holdout", [[], ["--holdout", "0.1"]], ids=str)
def test_eval_repeats_the_scores_of_embed(tmp_path, capsys, flags, holdout):
    edges = write_edges(tmp_path / "edges", random_edges(90, second_parents=2))
    trained, scored = run(capsys, "embed", edges, "--epochs", "9", *flags, *holdout), run(capsys, "eval")
    if "--undirected" not in flags:  # embed leaves out the measures that ignore directions
        scored = {key: value for key, value in scored.items() if not key.startswith("distortion")}
        if holdout:
            del scored["held_out"]["auc"], scored["held_out"]["auc_sampled"]
    assert scored.items() <= trained.items()
    assert ("held_out" in scored) == bool(holdout)
    if not holdout:
        assert run(capsys, "eval", "model.npz", edges)["map"] == trained["map"]


def test_held_out_parents_are_predicted_from_what_they_imply(capsys):
    arguments = ["embed", "--dataset", "mammals", "--holdout", "0.1", "--epochs", "60"]
    held_out = run(capsys, *arguments, "--holdout-from", "closure")["held_out"]
    assert held_out["edges"] == 118
    assert held_out["mean_rank"] < 60  # a guess would have 590
    assert run(capsys, "eval")["held_out"].items() >= held_out.items()
    assert cli.main(arguments) == 0
    assert "held-out edges, so they are guesses; --holdout-from closure" in capsys.readouterr().out


def test_eval_says_how_a_file_differs_from_the_models_edges(tmp_path, capsys):
    edges = random_edges(90, second_parents=2)
    run(capsys, "embed", write_edges(tmp_path / "edges", edges), "--epochs", "1", "--holdout", "0.1")
    assert cli.main(["eval", "model.npz", "edges"]) == 0
    assert f"includes {round(len(edges) / 10)} held-out edges" in capsys.readouterr().out
    assert cli.main(["eval", "model.npz", write_edges(tmp_path / "part", edges[:30])]) == 0
    assert "are not in the file" in capsys.readouterr().out


def test_a_sampled_score_says_so(tmp_path, capsys):
    run(capsys, "embed", write_edges(tmp_path / "edges", random_edges(50)), "--epochs", "0")
    assert cli.main(["eval", "--sample", "7"]) == 0
    assert "(a sample of 7 of 48 nodes)" in capsys.readouterr().out


@pytest.mark.thinned
@pytest.mark.parametrize("space", ["lorentz", "poincare", "euclidean", "sphere"])
@pytest.mark.parametrize("dim", ["1", "2"])
def test_the_smallest_hierarchy(tmp_path, capsys, space, dim):
    edges = write_edges(tmp_path / "edges", [("a", "b")])
    assert run(capsys, "embed", edges, "--dim", dim, "--manifold", space, "--out", "exact.name")["map"] == 1
    assert embed.Embedding.load("exact.name").names == ["a", "b"]


@pytest.mark.parametrize("stop", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_stopped_command_resumes_to_the_same_file(tmp_path, capsys, stop):
    arguments = ["embed", write_edges(tmp_path / "edges", random_edges(400)), "--epochs", "150"]
    run(capsys, *arguments, "--out", "whole.npz")
    (tmp_path / "model.npz").write_bytes(b"earlier")
    # A shell's background jobs ignore SIGINT, and hand that on.
    program = "import signal; signal.signal(2, signal.default_int_handler); import riemtorch.__main__"
    command = [sys.executable, "-c", program, *arguments, "--checkpoint-every", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "model.npz.checkpoint").exists():
            time.sleep(0.01)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert (tmp_path / "model.npz").read_bytes() == b"earlier"
    assert cli.main([*arguments, "--resume"]) == 0
    assert "resuming after epoch" in capsys.readouterr().out
    assert (tmp_path / "model.npz").read_bytes() == (tmp_path / "whole.npz").read_bytes()


@pytest.mark.parametrize("space", ["sphere", "lorentz:2,sphere:2"])
def test_auto_resumes_in_the_checkpoints_space_whichever_would_win_now(tmp_path, capsys, space):
    path = write_edges(tmp_path / "edges", random_edges(20))
    options = {"objective": "distortion", "epochs": 2, "checkpoint_every": 0}
    begun = embed.train(path, 4, manifold=space, checkpoint="model.npz.checkpoint", **options)
    flags = ["--objective", "distortion", "--manifold", "auto", "--dim", "4", "--epochs", "2", "--resume"]
    assert "tried" not in run(capsys, "embed", path, *flags)
    assert np.array_equal(embed.Embedding.load("model.npz").points, begun.points)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (None, [], "cannot read"),
        ("", [], "no edges"),
        ("a\ta\n", [], "nothing to embed"),
        ("a\tb\nb\tc\nc\ta\n", [], "'a' -> 'b' -> 'c' -> 'a'"),
        ("a\tb\n", ["--dim", "0"], "dim must be"),
        ("a\tb\n", ["--dim", "5000"], "at most 4,096"),
        ("a\tb\n", ["--epochs", "-1"], "epochs must be"),
        ("a\tb\n", ["--lr", "nan"], "lr must be"),
        ("a\tb\n", ["--device", "cuda:99"], "--device cpu"),
        ("a\tb\n", ["--checkpoint-every", "-1"], "seconds"),
        ("a\tb\n", ["--out", "missing/model.npz"], "folder"),
        ("a\tb\n", ["--out", "missing/"], "names a folder"),
        ("a\tb\n", ["--holdout-from", "closure"], "needs --holdout"),
        ("a\tb\n", ["--out", "."], "not a regular file"),
        ("a\tb\n", ["--out", "edges"], "overwrite"),
        ("a\tb\nc\tb\nd\tc\n", ["--lr", "1e200"], "smaller --lr"),
    ],
)
def test_bad_input_leaves_an_earlier_model_whole(tmp_path, capsys, text, arguments, message):
    (tmp_path / "model.npz").write_bytes(b"earlier")
    if text is not None:
        (tmp_path / "edges").write_text(text)
    assert cli.main(["embed", "edges", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "model.npz").read_bytes() == b"earlier"


def test_the_parser_offers_what_the_library_has():
    library = reading_choices | {
        "dataset": embed.DATASETS,
        "objective": embed.OBJECTIVES,
        "optimizer": embed.OPTIMIZERS,
        "holdout_from": HOLDOUT_SOURCES,
        "format": FORMATS,
        "coordinates": COORDINATES,
    }
    assert {name: tuple(choices) for name, choices in library.items()} == cli_arguments.CHOICES
    assert (cli_arguments.LABELS, cli_arguments.MAX_NODES) == (LABELS, MAX_NODES)


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [(["--version"], f"riemtorch {__version__}"), (["--help"], "neighbors"), (["embed", "-h"], "--holdout")],
)
def test_help_and_version(capsys, arguments, printed):
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments)
    assert printed in capsys.readouterr().out
