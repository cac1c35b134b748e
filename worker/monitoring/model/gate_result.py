"""The result of a promotion gate, which is stored with a retrained model."""

import msgspec


class GateResult(msgspec.Struct, frozen=True):
    name: str = msgspec.field(name="name")
    passed: bool = msgspec.field(name="passed")
    detail: str = msgspec.field(name="detail")
