"""A nest as the body of a C function of its buffers, `b`, and its arguments, `a`."""

from moorage.plugins import compiler as c
from moorage_c.expressions import TYPES, apply, identity, number


def nest_source(nest):
    pointers = [f"{TYPES[t.name]} *b{k} = b[{k}];" for k, t in enumerate(nest.operands)]
    store = f"b0[{offset(nest.store)}] = v{nest.result};"
    loops = looped(range(nest.rank), [*statements(nest.body, {}), store])
    return "\n".join([*pointers, *loops])


def looped(loops, lines):
    heads = [f"for (int64_t i{k} = 0; i{k} < a[{k}]; i{k}++)" for k in loops]
    return [*heads, "{", *lines, "}"]


def offset(address):
    terms = ["0" if address.base is None else f"a[{address.base}]"]
    for loop, stride in address.strides:
        terms.append(f"i{loop}" if stride is None else f"i{loop} * a[{stride}]")
    if address.computed is not None:
        terms.append(f"v{address.computed}")
    return " + ".join(terms)


def statements(body, dtypes):
    """Lines that define `v<id>` for each instruction. `dtypes` collects their types, by id."""
    for each in body:
        dtypes[each.id] = each.dtype
        match each:
            case c.Number():
                value = number(each.value, each.dtype)
            case c.Argument():
                value = f"a[{each.position}]"
            case c.Counter():
                value = f"i{each.loop}"
            case c.Read():
                value = f"b{each.operand}[{offset(each.address)}]"
            case c.Apply():
                args = [f"v{arg}" for arg in each.args]
                value = apply(each.function, args, each.dtype, dtypes[each.args[0]])
            case c.Given():
                value = "result" if each.operand is None else f"extra{each.operand}"
            case c.Guard():
                inside = f"(v{each.index} >= 0 && v{each.index} < v{each.bound})"
                yield f"if (!{inside}) b{each.status}[0] = a[{each.code}];"
                value = f"{inside} ? v{each.index} : 0"
            case c.Fold():
                value = f"total{each.id}"
                yield from fold(each, value, dtypes)
        yield f"{TYPES[each.dtype.name]} v{each.id} = {value};"


def fold(each, total, dtypes):
    # A running sum in `float` would drift over a million terms.
    kind = "double" if each.dtype.kind == "f" else TYPES[each.dtype.name]
    yield f"{kind} {total} = {identity(each.function, each.dtype)};"
    step = apply(each.function, [total, f"v{each.result}"], each.dtype, each.dtype)
    yield from looped(each.loops, [*statements(each.body, dtypes), f"{total} = {step};"])
