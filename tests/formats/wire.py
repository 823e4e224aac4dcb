"""Writes a protobuf message in any of the ways that the encoding allows."""

import struct

from google.protobuf.descriptor import FieldDescriptor as Field

VARINT, FIXED_64, SIZED, GROUP_START, GROUP_END, FIXED_32 = range(6)

LIBERTIES = (
    "fields in any order",
    "stated defaults",
    "omitted defaults",
    "split repeats",
    "unpacked repeats",
    "merged messages",
    "overridden scalars",
    "unknown fields",
    "long varints",
)


class Writer:
    """Takes each of `liberties` at about half of its chances."""

    def __init__(self, random, liberties):
        self.random, self.liberties = random, liberties

    def takes(self, liberty):
        assert liberty in LIBERTIES
        return liberty in self.liberties and self.random.random() < 0.5

    def write(self, message):
        return b"".join(self.records(message))

    def records(self, message):
        """One field's records keep their order; those of different fields need not."""
        queues = [self.field(message, field) for field in message.DESCRIPTOR.fields]
        if self.takes("unknown fields"):
            queues.insert(self.random.randint(0, len(queues)), [self.unknown()])
        turns = [iter(queue) for queue in queues]
        turns = [turn for turn, queue in zip(turns, queues, strict=True) for _ in queue]
        if "fields in any order" in self.liberties:
            self.random.shuffle(turns)
        return [next(turn) for turn in turns]

    def field(self, message, field):
        value = getattr(message, field.name)
        if hasattr(value, "extend"):
            return self.repeated(field, value)
        present = message.HasField(field.name)
        if field.type == Field.TYPE_MESSAGE:
            parts = self.cut(self.records(value), "merged messages") if present else []
            return [self.sized(field.number, b"".join(part)) for part in parts]
        if field.containing_oneof:  # There, to be present is itself a value.
            stated = present
        elif value == field.default_value:
            stated = (
                not self.takes("omitted defaults") if present else self.takes("stated defaults")
            )
        else:
            stated = True
        if not stated:
            return []
        earlier = [self.decoy(field)] if self.takes("overridden scalars") else []
        return [self.scalar(field, each) for each in (*earlier, value)]

    def repeated(self, field, values):
        if field.type == Field.TYPE_MESSAGE:
            return [self.sized(field.number, self.write(value)) for value in values]
        if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
            return [self.scalar(field, value) for value in values]
        if not values and not self.takes("stated defaults"):
            return []
        records = []
        for run in self.cut(list(values), "split repeats"):
            if self.takes("unpacked repeats"):
                records += [self.scalar(field, value) for value in run]
            else:
                packed = b"".join(self.number(field, value)[1] for value in run)
                records.append(self.sized(field.number, packed))
        return records

    def cut(self, items, liberty):
        count = self.random.randint(1, 3) if self.takes(liberty) else 0
        cuts = sorted(self.random.randint(0, len(items)) for _ in range(count))
        return [items[a:b] for a, b in zip([0, *cuts], [*cuts, len(items)], strict=True)]

    def decoy(self, field):
        if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
            return b"?" * self.random.choice([0, 4, 5000])
        return 1

    def unknown(self):
        """A field that ONNX does not define. A group may reuse the numbers that it does."""
        large = bytes(5000)
        inside = b"".join(self.sized(number, large) for number in (1, 5, 7, 9))
        return self.random.choice(
            [
                self.tag(900, VARINT) + self.varint(-1),
                self.tag(901, FIXED_64) + bytes(8),
                self.tag(902, FIXED_32) + bytes(4),
                self.sized(2**29 - 1, large),
                self.tag(903, GROUP_START) + inside + self.tag(903, GROUP_END),
            ]
        )

    def scalar(self, field, value):
        if isinstance(value, str | bytes):
            return self.sized(field.number, value.encode() if isinstance(value, str) else value)
        wire_type, content = self.number(field, value)
        return self.tag(field.number, wire_type) + content

    def number(self, field, value):
        if field.type == Field.TYPE_FLOAT:
            return FIXED_32, struct.pack("<f", value)
        if field.type == Field.TYPE_DOUBLE:
            return FIXED_64, struct.pack("<d", value)
        return VARINT, self.varint(value)

    def sized(self, number, content):
        return self.tag(number, SIZED) + self.varint(len(content), 5) + content

    def tag(self, number, wire_type):
        return self.varint(number << 3 | wire_type, 5)

    def varint(self, value, longest=10):
        value %= 2**64
        count = max(1, -(-value.bit_length() // 7))
        if self.takes("long varints"):
            count = self.random.randint(count, longest)
        return bytes(value >> 7 * i & 0x7F | 0x80 * (i < count - 1) for i in range(count))
