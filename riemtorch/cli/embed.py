"""Embed a hierarchy or a graph, and score the result."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from riemtorch import embed
from riemtorch.cli import scores, source
from riemtorch.embed.fitting.checkpoints import space_to_resume
from riemtorch.embed.fitting.option_checks import check_options
from riemtorch.embed.io.files import check_output
from riemtorch.embed.io.reading.report import count

_OPTIONS = ("dim", "objective", "manifold", "optimizer", "lr", "epochs", "seed", "device")


def run(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    settings = {name: getattr(options, name) for name in _OPTIONS}
    check_options(**settings)
    if options.holdout is None and options.holdout_from != "edges":
        raise embed.InputError("--holdout-from needs --holdout SHARE")
    if options.lengths and options.objective != "distortion":
        raise embed.InputError("--lengths needs --objective distortion")
    inputs, checkpoint = list(filter(None, [source.path(options)])), Path(f"{options.out}.checkpoint")
    check_output(options.out, inputs=inputs)
    check_output(checkpoint, "the checkpoint", inputs)
    if options.resume:
        settings["manifold"] = space_to_resume(checkpoint, options.manifold, options.dim)
    init = options.init and embed.Embedding.load(options.init)

    undirected = options.undirected or options.objective != "rank"
    edges, facts = source.read(options, say, undirected=undirected)
    graph = embed.Graph(edges, closure=options.closure, undirected=undirected, lengths=options.lengths)
    if options.objective == "distortion" and edges.weights is not None and not options.lengths:
        say("every edge counts as length 1; --lengths reads the weights as their lengths")
    if graph.closure:
        say(f"{count(graph.targets.nnz, 'edge')} in the closure")
    result: dict[str, Any] = {"read": facts, "pairs": graph.targets.nnz}
    if options.holdout is not None:
        graph = graph.hold_out(options.holdout, options.seed, options.holdout_from)
        if bridges := graph.bridges_held_out():
            remedy = "; --holdout-from closure keeps what they imply" * (
                graph.closure and options.holdout_from == "edges"
            )
            say(
                f"nothing that remains joins the ends of {bridges:,} held-out edges, so they are guesses{remedy}"
            )

    if settings["manifold"] == "auto" and init is None:
        say("trying a few spaces")
    training = embed.Training(graph, init=init, **settings)
    if training.tried:
        errors = "; ".join(f"{name} {error:.4f}" for name, error in training.tried.items())
        say(f"chose {training.settings['manifold']}, which had the least error: {errors}")
        # JSON has no infinity, which is the error of a space that diverged.
        result["tried"] = {
            name: error if error < math.inf else None for name, error in training.tried.items()
        }
    start = training.embedding() if options.objective == "rank" else None
    training.keep(checkpoint, options.checkpoint_every, options.resume)
    _say_where_it_starts(training.epoch, checkpoint, options.resume, say)
    if start is not None:
        result["start"] = scores.report(graph, start, say, None, "the start alone: ")
    del start
    try:
        embedding = training.run(progress=True)
    except KeyboardInterrupt:
        if checkpoint.exists():
            say(f"repeat the command with --resume to continue from {checkpoint}")
        raise
    if options.objective == "links":
        result["early_stopping"] = training.early_stopping()
        say(_about_stopping(result["early_stopping"]))
    del training
    embedding.save(options.out)
    checkpoint.unlink(missing_ok=True)
    say(f"wrote {options.out}")
    result |= {"out": str(options.out), "settings": embedding.settings}
    return result | scores.report(graph, embedding, say, None)


def _about_stopping(facts: dict[str, Any] | None) -> str:
    if facts is None:
        return (
            "no edges were set aside to stop early, which takes 200 edges, some pairs without one, 2 epochs "
            "and no --init"
        )
    return (
        "AUC {auc:.4f} on {edges:,} edges set aside, at its best in epoch {best_epoch:,}; stopped after epoch "
        "{stopped_after:,}, and trained afresh with those edges for {final_epochs:,}"
    ).format(**facts)


def _say_where_it_starts(epoch: int, checkpoint: Path, resume: bool, say: Callable[[str], None]) -> None:
    if epoch:
        say(f"resuming after epoch {epoch:,}")
    elif resume:
        say(f"there is no {checkpoint}, so training starts from the beginning")
    elif checkpoint.exists():
        say(f"this run will replace {checkpoint}; to continue that one, stop now and pass --resume")
