"""`top_keys`: scoring and selecting in rounds, so that only some queries' scores exist at a time."""

from functools import partial

from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Operation
from .pools import Round
from .scores import SCORING_KERNELS, SCORING_PARAMETERS, Scorer, Scoring, validate_scoring
from .selection import Selection, validate_selection

SCORE_BYTES = 256 << 20
"""The most that a round's scores take, unless one query's do."""


def _validate(
    plan: Plan,
    operands: Operands,
    top_k: object,
    include_tail: object,
    pool_size: object,
    causal: object,
    kv_len: object,
) -> tuple[Scoring, Selection]:
    scoring = validate_scoring(plan, operands, 1.0, pool_size, causal, kv_len)
    return scoring, validate_selection(plan, operands, scoring.horizon, top_k, include_tail)


def _rounds(whole: Round, most_queries: int) -> list[Round]:
    """The first is the largest."""
    tokens = min(whole.tokens, most_queries)
    batches = most_queries // tokens
    return [
        Round(batch, min(batches, whole.batches - batch), token, min(tokens, whole.tokens - token))
        for batch in range(0, whole.batches, batches)
        for token in range(0, whole.tokens, tokens)
    ]


def _match(name: str, request: tuple[Scoring, Selection], plan: Plan) -> str | None:
    scoring, selection = request
    if isinstance(kernel := SCORING_KERNELS[name](scoring, plan), str):
        return kernel
    if (reason := selection.fault(plan)) or not selection.out.size:
        return reason
    horizon, scorer = scoring.horizon, Scorer(scoring, plan, kernel)
    rounds = _rounds(horizon.whole, max(SCORE_BYTES // (4 * max(scoring.pools, 1)), 1))
    scores = plan.temporary("scores", "float32", (rounds[0].batches, rounds[0].tokens, scoring.pools))
    fields = scorer.horizon_fields | {"scores": scores, "out": horizon.batched(plan.write(selection.out))}
    for queries in rounds:
        scorer.launch(queries, scores, fills_hidden=False)
        selection.launch(plan, queries, fields)
    return None


TOP_KEYS = Operation(
    "top_keys", SCORING_PARAMETERS, _validate, {name: partial(_match, name) for name in SCORING_KERNELS}
)
