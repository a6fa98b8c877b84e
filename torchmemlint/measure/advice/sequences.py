"""Shorter sequences, for a model that embeds tokens."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torchmemlint.measure.advice.attention import without_any_scores
from torchmemlint.measure.advice.changes import Change, Run
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of

_EMBEDDING = "torch.nn.modules.sparse.Embedding"
# Less is a short text or a table's fields, which nobody would cut.
_LONG = 512
# Beyond a quarter, it is another task.
_DIVISORS = (2, 4)


def shorter_sequences(run: Run) -> Iterator[Change]:
    timeline = max(run.timelines, key=lambda it: peak_of(it.blocks))
    length, _ = _longest(timeline)
    for shorter in (length // divisor for divisor in _DIVISORS if length >= _LONG):
        yield Change(
            "shorter sequences",
            f"sequences of {shorter:,} tokens in place of {length:,}",
            f"cut or split each, as with a tokenizer's `truncation=True, max_length={shorter}`",
            partial(_shortened, shorter),
            "yes",
            "the model sees less context",
        )


def _longest(timeline: Timeline) -> tuple[int, int]:
    """The length and the count of the sequences that an embedding was given."""
    course, found = timeline.course, [(0, 0)]
    for block in timeline.blocks:
        for call in (course.calls[index] for index in block.output_of):
            if _EMBEDDING in course.layers[call.layer].bases and (whole := course.outermost_at(call.began)):
                match block.shape:
                    case (batch, length, _) if batch == whole.batch_size:
                        found.append((length, batch))
                    case (length, batch, _) if batch == whole.batch_size:
                        found.append((length, batch))
    return max(found)


def _shortened(most: int, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    length, batch = _longest(timeline)
    if length <= most:
        return blocks
    # A language model's labels are shifted by one, and its rows may be flattened.
    extents = {count * positions for count in (1, batch) for positions in (length, length - 1)}
    linear, changed = set(map(id, without_any_scores(timeline, blocks))), []
    for block in blocks:
        share = most / length if block.scales and extents.intersection(block.shape or extents) else 1
        changed.append(block.but(size=block.size * (share if id(block) in linear else share**2)))
    return changed
