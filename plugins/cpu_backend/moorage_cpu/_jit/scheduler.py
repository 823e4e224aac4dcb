"""The native code that walks a table of steps, and shares each step's items among threads.

The thread that calls a program *leads*: it deals the items of a step into one *lane* for each
thread, works, and waits until all are reported done. A thread takes items from the front of its
own lane, so that it meets the same pixels in one layer after another, and then from the back of
the others'. A *helper* looks at a step only once it holds one of its items. So the leader never
waits for a helper that is idle or has lost its core, and after a run none touches its memory.
"""

from dataclasses import dataclass

from moorage_cpu._jit.board import (
    ARGUMENTS,
    BUFFERS,
    DONE,
    EPOCH,
    FUNCTION,
    ITEMS,
    LANES,
    LED,
    LINE,
    SIZE,
    SLEEPERS,
    STEP,
    STEP_WORDS,
    STOP,
    WIDTH,
)
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BOOL, INT32, INT64, Pointer, Value

# A lane is one word: its next item, the end of its items, and how many threads may take part.
_ITEM_BITS = 24
MAX_ITEMS = (1 << _ITEM_BITS) - 1

_CORE = 1
"""The word after a lane says where its thread was last seen."""
_MAX_CORES = 1024
_CROWDING_NS = 2_000_000
"""How often a helper makes sure that it has a core to itself."""

_SPINS = 32
"""How often a waiting thread looks before it starts to offer its core to others."""
_PATIENCE_NS = 500_000
"""How long a helper looks for work before it sleeps."""
_FUTEX = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129


@dataclass(frozen=True, slots=True)
class Leader:
    """The part of the thread that runs a program.

    Called with the board, the table, its number of steps, and 0 or where to add the times.
    """

    def emit(self, k: Builder) -> None:
        board, times = k.buffers, k.pointer(k.thread, INT64)
        leading = Variable(k.number(False, BOOL))
        following = k.stack(1, INT64)
        following[0] = k.number(0)
        with k.repeat() as leave_if:
            leave_if((index := following[0]) >= k.item)
            following[0] = index + 1
            _add_time(k, times + index, -1)
            step = k.arguments + index * STEP_WORDS
            width = k.min(step[WIDTH], board[SIZE])  # it may be compiled for more threads
            shared = width > 1
            # While another run has the helpers, this one works alone and asks again at each step.
            with k.when(shared & ~leading.value):
                leading.value = _compare_exchange(board + LED, k.number(0), k.number(1))
            for case in k.cases([shared & leading.value, step[WIDTH] < 0]):
                if case == 0:
                    _share(k, board, step, width)
                elif case == 1:  # an end of a loop, which may choose another step to follow
                    _call(step, k.emit(f"ptrtoint {following} to i64", INT64), k.number(0))
                else:
                    with k.loop(0, step[ITEMS]) as item:
                        _call(step, item, k.number(0))
            _add_time(k, times + index, 1)
        with k.when(leading.value):
            _atomic_store(board + LED, k.number(0))


@dataclass(frozen=True, slots=True)
class Helper:
    """A helper thread's life. Its one argument points at the board's address and its number."""

    def emit(self, k: Builder) -> None:
        board, thread = k.buffer(0, INT64), k.buffers[1]
        checked = Variable(k.number(0))
        with k.repeat() as leave_if:
            seen = _atomic_load(board + EPOCH)
            leave_if(_atomic_load(board + STOP) > 0)
            with k.when((now := _now(k)) > checked.value + _CROWDING_NS):
                checked.value = now
                _leave_shared_core(k, board, thread)
            _work(k, board, thread)
            _wait_for_work(k, board, seen)


@dataclass(frozen=True, slots=True)
class Shutdown:
    """The kernel that tells the helpers to end. It is called with the board."""

    def emit(self, k: Builder) -> None:
        _atomic_store(k.buffers + STOP, k.number(1))
        _announce(k, k.buffers)


KERNELS = (Leader(), Helper(), Shutdown())


def _share(k: Builder, board: Pointer, step: Pointer, width: Value) -> None:
    items = step[ITEMS]
    k.do(f"store {step}, {board + STEP}")
    _atomic_store(board + DONE, k.number(0))
    _note_core(k, board, k.number(0))
    with k.loop(0, width) as lane:
        front, back = items * lane // width, items * (lane + 1) // width
        _atomic_store(_lane(board, lane), front | back << _ITEM_BITS | width << 2 * _ITEM_BITS)
    _announce(k, board)
    _work(k, board, k.number(0))
    looks = Variable(k.number(0))
    with k.repeat() as leave_if:
        leave_if(_atomic_load(board + DONE).equals(items))
        _relax(k, looks)


def _work(k: Builder, board: Pointer, thread: Value) -> None:
    done, size = Variable(k.number(0)), board[SIZE]
    with k.loop(0, size) as distance:
        lane, own = _lane(board, (thread + distance) % size), distance.equals(0)
        with k.repeat() as leave_if:
            word = _atomic_load(lane)
            front, back = word & MAX_ITEMS, word >> _ITEM_BITS & MAX_ITEMS
            leave_if((front >= back) | (thread >= word >> 2 * _ITEM_BITS))
            with k.when(_compare_exchange(lane, word, word + k.select(own, 1, -1 << _ITEM_BITS))):
                _call(k.pointer(board[STEP], INT64), k.select(own, front, back - 1), thread)
                done.value += 1
    with k.when(done.value > 0):
        _add(board + DONE, done.value)


def _announce(k: Builder, board: Pointer) -> None:
    _add(board + EPOCH, k.number(1))
    with k.when(_atomic_load(board + SLEEPERS) > 0):
        _futex(k, board + EPOCH, _FUTEX_WAKE_PRIVATE, k.number(2**31 - 1))
        _yield(k)  # A helper that was woken on this core gets its chance to step aside.


def _leave_shared_core(k: Builder, board: Pointer, thread: Value) -> None:
    """Leave a core on which an earlier thread of the pool works, if another one is allowed.

    Linux often wakes a thread on its waker's core, above all in a virtual machine, and may leave
    both there for half a second while a core idles. The thread's affinity ends as it began.
    """
    words, own = _MAX_CORES // 64, _note_core(k, board, thread)
    allowed, free = k.stack(words, INT64), k.stack(words, INT64)
    crowded, ok = Variable(k.number(False, BOOL)), k.number(0, INT32)
    with k.loop(0, thread) as other:
        crowded.value |= _atomic_load(_lane(board, other) + _CORE).equals(own)

    def affinity(verb: str, cores: Pointer) -> Value:
        return k.call(f"sched_{verb}affinity", ok, ok, k.number(8 * words), cores).equals(ok)

    with k.when(crowded.value), k.when(affinity("get", allowed)):
        free.store(allowed.load(words))
        with k.loop(0, thread) as other:
            core = _atomic_load(_lane(board, other) + _CORE)
            free[core >> 6] &= ~(k.number(1) << (core & 63))
        with k.when(affinity("set", free)):
            affinity("set", allowed)
            _note_core(k, board, thread)


def _note_core(k: Builder, board: Pointer, thread: Value) -> Value:
    core = k.call("sched_getcpu", k.number(0, INT32)).convert("zext", INT64) % _MAX_CORES
    _atomic_store(_lane(board, thread) + _CORE, core)
    return core


def _wait_for_work(k: Builder, board: Pointer, seen: Value) -> None:
    looks, deadline = Variable(k.number(0)), _now(k) + _PATIENCE_NS
    with k.repeat() as leave_if:
        leave_if(~_atomic_load(board + EPOCH).equals(seen))
        _relax(k, looks)
        with k.when(looks.value > _SPINS), k.when(_now(k) > deadline):
            _add(board + SLEEPERS, k.number(1))
            _futex(k, board + EPOCH, _FUTEX_WAIT_PRIVATE, seen & 0xFFFFFFFF)
            _add(board + SLEEPERS, k.number(-1))


def _relax(k: Builder, looks: Variable[Value]) -> None:
    looks.value += 1
    for case in k.cases([looks.value > _SPINS]):
        if case == 0:
            _yield(k)
        elif k.target.machine == "x86_64":
            k.invoke("llvm.x86.sse2.pause")
        else:
            k.invoke("llvm.aarch64.isb", k.number(15, INT32))


def _yield(k: Builder) -> None:
    k.call("sched_yield", k.number(0, INT32))


def _call(step: Pointer, item: Value, thread: Value) -> None:
    k = step.k
    function, buffers, arguments = (k.pointer(step[at]) for at in (FUNCTION, BUFFERS, ARGUMENTS))
    k.do(f"call void {function.name}({buffers}, {arguments}, {item}, {thread})")


def _lane(board: Pointer, number: Value) -> Pointer:
    return board + LANES + number * LINE


def _add_time(k: Builder, total: Pointer, sign: int) -> None:
    with k.when(~k.thread.equals(0)):
        total[0] += _now(k) * sign


def _now(k: Builder) -> Value:
    time, monotonic = k.stack(2, INT64), k.number(1, INT32)
    k.call("clock_gettime", monotonic, monotonic, time)
    return time[0] * 1_000_000_000 + time[1]


def _futex(k: Builder, word: Pointer, operation: int, value: Value) -> None:
    number = k.number(_FUTEX[k.target.machine])
    k.call("syscall", number, number, word, k.number(operation), value, k.number(0))


def _atomic_load(word: Pointer) -> Value:
    return word.k.emit(f"load atomic i64, {word} seq_cst, align 8", INT64)


def _atomic_store(word: Pointer, value: Value) -> None:
    word.k.do(f"store atomic {value}, {word} release, align 8")


def _add(word: Pointer, value: Value) -> None:
    word.k.emit(f"atomicrmw add {word}, {value} seq_cst", INT64)


def _compare_exchange(word: Pointer, old: Value, new: Value) -> Value:
    pair = word.k.define(f"cmpxchg {word}, {old}, {new} seq_cst seq_cst", "{i64, i1}")
    return word.k.emit(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)
