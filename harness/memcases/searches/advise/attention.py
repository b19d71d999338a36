"""The fix that replaces attention which materializes its scores with a fused kernel.

`fused_attention` handles three forms. nn.MultiheadAttention gets `need_weights=False`, a transformers model gets its
"sdpa" implementation, and a hand-written `softmax(q @ k.T) @ v` is rewritten to call `scaled_dot_product_attention`.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import SAME, Equivalence, depends, differs, worst
from memcases.searches.advise.loops import names_in
from memcases.searches.advise.source_edits import Inapplicable, SourceFile, called

# scaled_dot_product_attention takes `scale` from this version of torch on.
_TAKES_SCALE = [2, 1]
_TRANSPOSED = re.compile(r"(.+)\.(?:transpose\((?:-2, -1|-1, -2|2, 3|3, 2)\)|mT)")
_VERY_NEGATIVE = re.compile(r"-.*(inf|e\+?\d|\d{4}).*|float\('-inf'\)|.*\.min")
_MINUS_INFINITY = re.compile(r"float\('-inf'\)|-float\('inf'\)|-\w+\.inf")
# This matches a part of a mask that is broadcast over the keys.
_ALONG_KEYS = re.compile(r":, None]|\.unsqueeze\(-1\)")


def fused_attention(draft: Draft, level: int) -> Applied:
    survey, model = draft.program.survey, draft.program.models[0]
    has_dropped = [_turn_off_need_weights(draft.source(place.file), place.line) for place in survey.weighings]
    matches = []
    for file in (file for file, text in survey.texts.items() if "softmax" in text):
        matches += _fuse_manual_attention(draft.source(file), survey.torch >= _TAKES_SCALE)
    verdicts = [each.verdict for each in matches]
    if model.attention == "eager" and model.has_sdpa:
        verdicts.append(
            depends(f"transformers' sdpa code for a {model.kind} may omit a part, such as a cap on the scores")
        )
        found = draft.call(model.made, "from_pretrained", "from_config")
        if found:
            found[0].set_keyword(found[1], "attn_implementation", '"sdpa"')
        else:
            binding = draft.binding(model)
            binding.source.insert_after(binding.statement, f'{binding.name}.set_attn_implementation("sdpa")')
    elif not matches and not any(has_dropped):
        version = ".".join(map(str, survey.transformers))
        reasons = {
            None: "No attention was found that builds its scores as softmax(q @ k.T) @ v, and uses them for no more.",
            "eager": f"transformers {version} has no fused attention for a {model.kind}. A later version may.",
        }
        raise Inapplicable(reasons.get(model.attention, f"The model uses {model.attention} already."))
    if any(has_dropped) or not matches or any("dropout_p" in each.keywords for each in matches):
        verdicts.append(draft.program.evidence().on_dropout())
    return Applied("fused attention", worst(*verdicts))


def _turn_off_need_weights(source: SourceFile, line: int) -> bool:
    """Pass `need_weights=False` in the call on this line if its weights are unused. Return whether they were.

    nn.MultiheadAttention builds the scores only to return them, which is its default.
    """
    for node in ast.walk(source.tree):
        call = getattr(node, "value", None)
        is_first = isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "0"
        is_ignored = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).rstrip(")").endswith(", _")
        if (is_first or is_ignored) and isinstance(call, ast.Call) and source.covers(call, line):
            source.set_keyword(call, "need_weights", "False")
            source.commit()
            return True
    return False


def _fuse_manual_attention(source: SourceFile, takes_scale: bool) -> list[_AttentionMatch]:
    """Rewrite each hand-written attention in the file, and return the matches."""
    changed = []
    for function in (node for node in ast.walk(source.tree) if isinstance(node, ast.FunctionDef)):
        for block in (getattr(node, name, None) for node in ast.walk(function) for name in ("body", "orelse")):
            for index, statement in enumerate(block if isinstance(block, list) else ()):
                for node in ast.walk(statement) if isinstance(statement, ast.Assign | ast.Return) else ():
                    match = _AttentionMatch(source, block[:index])  # type: ignore[index]
                    call = match.as_fused(node, takes_scale) if isinstance(node, ast.expr) else None
                    if call and isinstance(node, ast.expr) and match.is_all_unused(function, node):
                        source.replace(node, call)
                        for each in match.absorbed:
                            source.remove(each)
                        changed.append(match)
    if changed:
        source.prepare("import torch")
    return changed


@dataclass
class _AttentionMatch:
    """A match of `dropout(softmax(mask(q @ k.T * scale))) @ v`, traced back from the last product.

    `earlier` are the statements still to search, and `absorbed` those that the fused call replaces.
    """

    source: SourceFile
    earlier: list[ast.stmt]
    absorbed: list[ast.stmt] = field(default_factory=list)
    keywords: dict[str, str] = field(default_factory=dict)
    verdict: Equivalence = SAME

    def as_fused(self, node: ast.expr, takes_scale: bool) -> str | None:
        """Return the code of the fused call that replaces `node`, or None if `node` isn't attention."""
        if not (outer := _factors(node)):
            return None
        weights = self._value(outer[0])
        if isinstance(weights, ast.Call) and re.fullmatch(r"self\.\w*drop\w*", dropout := ast.unparse(weights.func)):
            self.keywords["dropout_p"] = f"{dropout}.p if self.training else 0.0"
            weights = self._value(weights.args[0])
        if not (scores := _softmax_of(weights)):
            return None
        scores, scale = self._unmasked(self._value(scores)), "1.0"
        if isinstance(scores, ast.BinOp) and isinstance(scores.op, ast.Mult | ast.Div):
            scale = ast.unparse(ast.BinOp(ast.Constant(1), scores.op, scores.right)).removeprefix("1 * ")
            scores = self._value(scores.left)
        if not (inner := _factors(scores)) or not (key := _TRANSPOSED.fullmatch(ast.unparse(inner[1]))):
            return None
        query = ast.unparse(inner[0])
        if takes_scale:
            self.keywords["scale"] = scale
        else:
            query = query if isinstance(inner[0], ast.Name) else f"({query})"
            query = f"{query} * ({scale} * {query}.size(-1) ** 0.5)"
        words = [query, key[1], ast.unparse(outer[1]), *(f"{name}={value}" for name, value in self.keywords.items())]
        return f"torch.nn.functional.scaled_dot_product_attention({', '.join(words)})"

    def is_all_unused(self, function: ast.FunctionDef, product: ast.expr) -> bool:
        """Return whether nothing else reads the scores, and nothing in between changes their inputs."""
        gone: list[ast.stmt | ast.expr] = [*self.absorbed, product]
        inside = {id(each) for each in names_in(gone) + names_in(gone, ast.Store)}
        made, first = {each.id for each in names_in(self.absorbed, ast.Store)}, min(each.lineno for each in gone)
        read = {each.id for each in names_in(self.absorbed)}
        stores = names_in([function], ast.Store)
        stored = [each for each in stores if first <= each.lineno < product.lineno]
        rebound = [each.lineno for each in stores if each.id in made and id(each) not in inside]
        until = min((line for line in rebound if line >= product.lineno), default=function.end_lineno or 0)
        loaded = [each for each in names_in([function]) if first <= each.lineno <= until and each.id in made]
        return all(id(each) in inside for each in [*loaded, *(each for each in stored if each.id in read)])

    def _value(self, node: ast.expr) -> ast.expr:
        """Return the expression last assigned to a name, and absorb its statement.

        `if mask is not None: x = x.masked_fill(...)` is read as a conditional expression.
        """
        for index in reversed(range(len(self.earlier) if isinstance(node, ast.Name) else 0)):
            statement = self.earlier[index]
            if ast.unparse(node) not in [each.id for each in names_in([statement], ast.Store)]:
                continue
            is_choice = isinstance(statement, ast.If) and len(statement.body) == 1 and not statement.orelse
            assigned = statement.body[0] if is_choice and isinstance(statement, ast.If) else statement
            if not isinstance(assigned, ast.Assign) or list(map(ast.unparse, assigned.targets)) != [ast.unparse(node)]:
                break
            self.absorbed.append(statement)
            self.earlier = self.earlier[:index]
            return ast.IfExp(statement.test, assigned.value, node) if isinstance(statement, ast.If) else assigned.value
        return node

    def _unmasked(self, node: ast.expr) -> ast.expr:
        """Return the scores inside a `masked_fill`, and record its mask as `attn_mask`."""
        fill = node.body if isinstance(node, ast.IfExp) else node
        if not (isinstance(fill, ast.Call) and isinstance(fill.func, ast.Attribute) and called(fill) == "masked_fill"):
            return node
        is_same = not isinstance(node, ast.IfExp) or ast.dump(node.orelse) == ast.dump(fill.func.value)
        if len(fill.args) != 2 or not _VERY_NEGATIVE.fullmatch(ast.unparse(fill.args[1])) or not is_same:
            return node
        condition = f" if {ast.unparse(node.test)} else None" if isinstance(node, ast.IfExp) else ""
        self.keywords["attn_mask"] = ast.unparse(ast.UnaryOp(ast.Invert(), fill.args[0])) + condition
        self.verdict = _judge_fill(self.source.place(fill), *fill.args)
        return self._value(fill.func.value)


def _judge_fill(place: str, mask: ast.expr, value: ast.expr) -> Equivalence:
    """Return the effect on results of a boolean mask in place of this fill. Only wholly masked rows differ."""
    if _MINUS_INFINITY.fullmatch(ast.unparse(value)):
        return SAME
    rows = f"{place} gives a wholly masked row the mean of the values, where a fused kernel gives zeros or NaN"
    if _ALONG_KEYS.search(ast.unparse(mask)):
        return differs(f"{rows}, and its mask covers whole rows")
    return depends(f"{rows}, so no row may be wholly masked")


def _factors(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return node.left, node.right
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.matmul" and len(node.args) == 2:
        return node.args[0], node.args[1]
    return None


def _softmax_of(node: ast.expr) -> ast.expr | None:
    """Return the input of a softmax over the last dimension, called as a function or a method, or else None."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node) == "softmax"):
        return None
    *given, last = [node.func.value, *node.args, *(each.value for each in node.keywords if each.arg == "dim")]
    return given[-1] if given and ast.unparse(last) == "-1" else None
