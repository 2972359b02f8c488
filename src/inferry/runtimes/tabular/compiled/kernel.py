"""The machine code that walks an ensemble's trees. llvmlite compiles it at load, so no compiler has to be installed.

In Python, the kernel would read:

    for each block of rows:
        for each row in the block:
            return 1 if a value is out of range
            slots[2 * feature], slots[2 * feature + 1] = the value, or (-inf, +inf) if it is missing
            scores[row] = base
        for each group of LANES trees:
            for each row in the block:
                at = the group's roots
                repeat, until no lane moves:
                    for each lane: at[lane] = nodes[at[lane]].child + (slots[node.slot] > node.threshold)
                for each lane: scores[row, the tree's output:] += values[at[lane]]
        divide the block's scores by the divisor

A step has no branch, and the lanes do not depend on each other, so the processor overlaps their loads. A split that
sends missing values left reads the first of its feature's two slots, and one that sends them right reads the second.
A leaf is its own child, with an infinite threshold. The trees are added in their order, as their library adds them.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from inferry.core.tensors import Array

LANES = 12
NODE = np.dtype([("threshold", "f8"), ("slot", "u4"), ("child", "u4")])
#: The slots of one block of rows lie on the stack, and should stay in the processor's cache beside a group of trees.
_BLOCK_BYTES = 128 * 1024
#: A leaf with more values than this is added in a loop, and not as one vector.
_MAX_VECTOR = 32
_DOUBLE = np.dtype(np.float64)
_COMPILER_LOCK = threading.Lock()
#: The cheapest way to hand an array's memory to ctypes.
_pointer_to = (ctypes.c_char * 0).from_buffer


@dataclasses.dataclass(frozen=True)
class FlatTrees:
    """An ensemble as the contiguous arrays that the kernel reads."""

    #: The nodes, with dtype `NODE`. A split's right child directly follows its left child.
    nodes: Array
    #: For each node, the values that it adds if it is a leaf. Their dtype is the precision of the sums.
    values: Array
    #: For each tree, its root and the first score that it adds to, as uint32. Their number is a multiple of `LANES`.
    roots: Array
    outputs: Array
    #: The scores before any tree is added.
    base: Array
    divisor: int
    features: int
    #: The kernel declines a value beyond this magnitude, and a missing value unless `takes_missing` is set.
    limit: float
    takes_missing: bool
    #: For each node, where its bits begin in `category_bits`. That is 0, and bit 0 is clear, for a numeric split.
    category_starts: Array | None = None
    #: For each code of a categorical split, whether it goes right.
    category_bits: Array | None = None


class _Form(NamedTuple):
    """What the machine code depends on. All ensembles of one form run the same code."""

    is_single_precision: bool
    #: The number of scores of a row, and the number of values in a leaf.
    score_count: int
    leaf_width: int
    #: Whether the trees add to different scores.
    has_outputs: bool
    has_divisor: bool
    has_categories: bool
    takes_missing: bool


#: The rest of an ensemble reaches the code as a record of these fields: arrays' addresses, counts and real numbers.
_ADDRESSES = ("nodes", "values", "roots", "outputs", "base", "category_starts", "category_bits")
_COUNTS = ("tree_count", "features", "block_size")
_REALS = ("divisor", "limit")
_RECORD = struct.Struct(f"{len(_ADDRESSES) + len(_COUNTS)}Q{len(_REALS)}d")


class Kernel:
    """Scores one ensemble. Calls release the GIL, and any number of threads may make them at once."""

    def __init__(self, trees: FlatTrees) -> None:
        form = _Form(
            is_single_precision=trees.base.dtype == np.float32,
            score_count=len(trees.base),
            leaf_width=trees.values.shape[1],
            has_outputs=bool(trees.outputs.any()),
            has_divisor=trees.divisor != 1,
            has_categories=trees.category_starts is not None,
            takes_missing=trees.takes_missing,
        )
        with _COMPILER_LOCK:
            self._function = _compile(form)
        arrays = (getattr(trees, name) for name in _ADDRESSES)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        block_size = max(1, _BLOCK_BYTES // (16 * trees.features))
        self._record = _RECORD.pack(
            *addresses, len(trees.roots), trees.features, block_size, trees.divisor, trees.limit
        )
        self._trees = trees  # This keeps the arrays alive, since the record holds their addresses.
        self._row_bytes, self._width, self._precision = 8 * trees.features, len(trees.base), trees.base.dtype

    def score(self, matrix: Array) -> Array | None:
        """Return the scores of a matrix, or `None` if the kernel has declined a value."""
        count, rows = len(matrix), (matrix if matrix.dtype is _DOUBLE else matrix.astype(_DOUBLE)).tobytes()
        if not rows or len(rows) != count * self._row_bytes:  # The machine code checks no bounds.
            raise ValueError(f"expected rows of {self._trees.features} values, got the shape {matrix.shape}")
        scores: Any = np.empty((count, self._width), self._precision)
        return None if self._function(self._record, rows, count, _pointer_to(scores)) else scores


@functools.cache
def _compile(form: _Form) -> Any:
    from llvmlite import binding, ir

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_Emitter(ir, form).module)), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)
    function: Any = prototype(engine.get_function_address("score"))
    function.engine = engine  # The engine owns the machine code.
    return function


class _Emitter:
    """Writes the function `score(record, rows, count, scores)` in LLVM's intermediate representation."""

    def __init__(self, ir: Any, form: _Form) -> None:
        self._ir, self._form = ir, form
        self._byte, self._word, self._index = ir.IntType(8), ir.IntType(32), ir.IntType(64)
        self._double = ir.DoubleType()
        self._score = ir.FloatType() if form.is_single_precision else self._double
        self.module = ir.Module()
        parameters = [self._index.as_pointer(), self._double.as_pointer(), self._index, self._score.as_pointer()]
        function = ir.Function(self.module, ir.FunctionType(self._word, parameters), "score")
        code = self._code = ir.IRBuilder(function.append_basic_block())
        record, *arguments = function.args
        self._fields = {}
        for position, name in enumerate((*_ADDRESSES, *_COUNTS, *_REALS)):
            field = code.load(code.gep(record, [self._index(position)]), align=1)
            self._fields[name] = code.bitcast(field, self._double) if name in _REALS else field
        self._emit(*arguments)

    def _emit(self, rows: Any, count: Any, scores: Any) -> None:
        code, form = self._code, self._form
        tree_count, features, block_size = (self._fields[name] for name in _COUNTS)
        slot_count, width = code.add(features, features), self._index(form.score_count)
        slots = code.alloca(self._double, code.mul(block_size, slot_count))
        with self._loop(count, block_size) as first:
            remaining = code.sub(count, first)
            size = code.select(code.icmp_signed("<", remaining, block_size), remaining, block_size)
            block_rows, block_scores = self._row(rows, first, features), self._row(scores, first, width)
            with self._loop(size) as row:
                self._fill_slots(self._row(block_rows, row, features), self._row(slots, row, slot_count))
                with self._loop(width) as output:
                    base = self._read("base", self._score, output)
                    code.store(base, code.gep(self._row(block_scores, row, width), [output]))
            with self._loop(tree_count, self._index(LANES)) as group, self._loop(size) as row:
                lanes = [code.add(group, self._index(lane)) for lane in range(LANES)]
                roots = [self._read_index("roots", each) for each in lanes]
                leaves = self._walk(roots, self._row(slots, row, slot_count))
                for tree, leaf in zip(lanes, leaves, strict=True):
                    target = self._row(block_scores, row, width)
                    if form.has_outputs:
                        target = code.gep(target, [self._read_index("outputs", tree)])
                    self._add_leaf(leaf, target)
            if form.has_divisor:
                divisor = code.fptrunc(self._fields["divisor"], self._score)
                with self._loop(code.mul(size, width)) as index:
                    score = code.gep(block_scores, [index])
                    code.store(code.fdiv(code.load(score), divisor), score)
        code.ret(self._word(0))

    def _fill_slots(self, row: Any, slots: Any) -> None:
        code = self._code
        # An ordered comparison is false for NaN, and an unordered one is true.
        compare = code.fcmp_ordered if self._form.takes_missing else code.fcmp_unordered
        with self._loop(self._fields["features"]) as feature:
            value = code.load(code.gep(row, [feature]), align=1)
            magnitude = code.call(self.module.declare_intrinsic("llvm.fabs", [self._double]), [value])
            with code.if_then(compare(">", magnitude, self._fields["limit"]), likely=False):
                code.ret(self._word(1))
            is_missing = code.fcmp_unordered("uno", value, value)
            for side, substitute in enumerate((-math.inf, math.inf)):
                slot = code.gep(self._row(slots, feature, self._index(2)), [self._index(side)])
                code.store(code.select(is_missing, self._double(substitute), value), slot)

    def _walk(self, roots: list[Any], slots: Any) -> list[Any]:
        """Move each lane from its root to its leaf."""
        code = self._code
        before, body, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        nodes = [code.phi(self._index) for _ in roots]
        children = [self._step(node, slots) for node in nodes]
        moved = self._index(0)
        for node, root, child in zip(nodes, roots, children, strict=True):
            node.add_incoming(root, before)
            node.add_incoming(child, body)
            moved = code.or_(moved, code.xor(node, child))
        code.cbranch(code.icmp_unsigned("!=", moved, self._index(0)), body, after)
        code.position_at_end(after)
        return children

    def _step(self, node: Any, slots: Any) -> Any:
        code = self._code
        record = self._address("nodes", self._ir.LiteralStructType([self._double, self._word, self._word]))
        threshold, slot, child = (code.load(code.gep(record, [node, self._word(field)])) for field in range(3))
        value = code.load(code.gep(slots, [code.zext(slot, self._index)]))
        goes_right = code.zext(code.fcmp_ordered(">", value, threshold), self._index)
        if self._form.has_categories:
            start = self._read_index("category_starts", node)
            # The mask is all ones for a categorical split, whose value is a code, and zero for any other node.
            mask = code.sext(code.icmp_unsigned("!=", start, self._index(0)), self._index)
            as_code = code.bitcast(code.and_(code.bitcast(value, self._index), mask), self._double)
            bit = code.add(start, code.fptosi(as_code, self._index))
            byte = code.zext(self._read("category_bits", self._byte, code.lshr(bit, self._index(3))), self._index)
            is_set = code.and_(code.lshr(byte, code.and_(bit, self._index(7))), self._index(1))
            goes_right = code.or_(goes_right, is_set)
        return code.add(code.zext(child, self._index), goes_right)

    def _add_leaf(self, leaf: Any, scores: Any) -> None:
        code, width = self._code, self._form.leaf_width
        values = self._row(self._address("values", self._score), leaf, self._index(width))
        if width > _MAX_VECTOR:
            with self._loop(self._index(width)) as index:
                self._add(code.gep(values, [index]), code.gep(scores, [index]))
        else:
            vector = (self._ir.VectorType(self._score, width) if width > 1 else self._score).as_pointer()
            self._add(code.bitcast(values, vector), code.bitcast(scores, vector))

    def _add(self, source: Any, target: Any) -> None:
        code = self._code
        code.store(code.fadd(code.load(target, align=4), code.load(source, align=4)), target, align=4)

    @contextlib.contextmanager
    def _loop(self, stop: Any, step: Any = None) -> Iterator[Any]:
        """Emit `for index in range(0, stop, step)`, where `stop` is above 0 and `step` is 1 by default."""
        code = self._code
        before, body = code.block, code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = code.phi(self._index)
        index.add_incoming(self._index(0), before)
        yield index
        following, after = code.add(index, step or self._index(1)), code.append_basic_block()
        index.add_incoming(following, code.block)
        code.cbranch(code.icmp_signed("<", following, stop), body, after)
        code.position_at_end(after)

    def _row(self, matrix: Any, row: Any, width: Any) -> Any:
        return self._code.gep(matrix, [self._code.mul(row, width)])

    def _address(self, array: str, element: Any) -> Any:
        return self._code.inttoptr(self._fields[array], element.as_pointer())

    def _read(self, array: str, element: Any, index: Any) -> Any:
        return self._code.load(self._code.gep(self._address(array, element), [index]))

    def _read_index(self, array: str, index: Any) -> Any:
        return self._code.zext(self._read(array, self._word, index), self._index)
