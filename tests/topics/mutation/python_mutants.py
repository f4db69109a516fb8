"""Machine-made mutants of a right Python function, and how a checker fares on them."""

import ast
import copy
import inspect
import random
import textwrap
from collections import defaultdict
from functools import partial

import torch

OPERATORS = {
    ast.Add: [ast.Sub, ast.Mult],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult, ast.FloorDiv],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.Pow: [ast.Mult],
}
ATTRIBUTES = {
    "cos": ["sin"],
    "sin": ["cos"],
    "float": ["half", "bfloat16", "double"],
    "double": ["float", "half", "bfloat16"],
    "float32": ["float16", "bfloat16"],
    "amax": ["amin", "mean", "sum"],
    "ceil": ["floor", "round", "trunc"],
    "floor": ["ceil", "round", "trunc"],
    "log2": ["log"],
    "exp2": ["exp"],
    "abs": ["clone", "relu"],
    "clone": ["detach"],
}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TILES = (2, 4, 8, 16, 32, 64, 128, 256, 1024, 2048, 4096)


def one_tile(x, axis, limit):
    """As if a kernel stopped after one tile along this axis, and left zeros."""
    x = x.clone()
    x.movedim(axis, 0)[limit:] = 0
    return x


def wrapped(x, axis, limit):
    """As if the index along this axis lacked its tile's offset."""
    return x.index_select(axis, torch.arange(x.shape[axis]) % limit)


def whole_tiles(x, axis, limit):
    """As if the number of tiles were rounded down, though never to none."""
    return one_tile(x, axis, max(x.shape[axis] // limit, 1) * limit)


TILE_FAULTS = {fault.__name__: fault for fault in (one_tile, wrapped, whole_tiles)}


def replacements(node, names, draw):
    def but(**fields):
        return type(node)(**vars(node) | fields)

    match node:
        case ast.Constant(value=bool(flag)):
            yield but(value=not flag)
        case ast.Constant(value=int(n)):
            yield from (but(value=m) for m in sorted({n + 1, n - 1, 2 * n, n // 2} - {n}))
        case ast.Constant(value=float(x)):
            yield from (but(value=x * by) for by in (0, 0.5, 0.999, 1.001, 1.05, 2, 1e4))
        case ast.BinOp():
            yield from (but(op=op()) for op in OPERATORS.get(type(node.op), []))
            yield from (node.left, node.right)
        case ast.UnaryOp():
            yield node.operand
        case ast.Attribute():
            yield from (but(attr=other) for other in ATTRIBUTES.get(node.attr, []))
        case ast.Call(func=ast.Attribute(value=owner)):
            yield owner
        case ast.Name(ctx=ast.Load()) if node.id in names:
            yield but(id=names[names.index(node.id) - 1])
        case ast.Assign():
            yield ast.Pass()
            value = f"({ast.unparse(node.value)})"
            changed = [f"{value}.to(torch.{d}).to({value}.dtype)" for d in ("half", "bfloat16")]
            changed += [
                f"{draw.choice(list(TILE_FAULTS))}({value}, {axis}, {limit})"
                for axis in range(4)
                for limit in draw.sample(TILES, 4)
            ]
            yield from (but(value=ast.parse(text, mode="eval").body) for text in changed)


def mutants(program, draw):
    """Each change of one node: what it is, and a function that builds the changed program."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(program)))
    stored = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    names = list(dict.fromkeys(node.id for node in stored))

    def build(index, new):
        changed = copy.deepcopy(tree)
        old = list(ast.walk(changed))[index]

        class Swap(ast.NodeTransformer):
            def visit(self, node):
                return new if node is old else self.generic_visit(node)

        scope = program.__globals__ | TILE_FAULTS
        exec(ast.unparse(Swap().visit(changed)), scope)
        return scope[program.__name__]

    for index, node in enumerate(ast.walk(tree)):
        for new in replacements(node, names, draw):
            change = f"{ast.unparse(node)[:40]} -> {ast.unparse(new)}"
            yield f"{program.__name__}, line {node.lineno}: {change}", partial(build, index, new)


def census(subjects, sample=None, seed=0):
    """The mutants of `subjects.PROGRAMS`, by what the oracle and the checker say of each.

    `subjects.oracle(mutant, program)` says "faulty", "harmless", "borderline" if its error is
    within rounding of the limit, or "broken" if not even the simplest call runs.
    `subjects.check(mutant, program, dtype, seed)` returns the checker's Results.
    """
    draw, outcomes = random.Random(seed), defaultdict(list)
    made = [(p, *mutant) for p in subjects.PROGRAMS for mutant in mutants(p, draw)]
    for number, (program, name, build) in enumerate(draw.sample(made, sample or len(made))):
        if (truth := subjects.oracle(build(), program)) in ("broken", "borderline"):
            outcomes[truth, None].append(name)
            continue
        verdicts = set()
        for dtype in DTYPES:
            verdicts |= set(subjects.check(build(), program, dtype, number).counts())
            if is_flagged := bool(verdicts & {"wrong", "hazard", "error"}):
                break
        said = "flagged" if is_flagged else "unsupported" if "unsupported" in verdicts else "passed"
        outcomes[truth, said].append(name)
    return outcomes
