"""What a launch executed: how often a warp of each CTA ran each statement."""

import re
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Statement:
    line: int  # counted from 1
    opcode: str  # with its modifiers, as in "atom.global.add.u32"


@dataclass(frozen=True)
class Counts:
    """A warp counts once, however many of its lanes pass the guard, and not at all if none does.

    Lanes that have parted count as warps of their own.
    """

    kernel: str
    statements: tuple[Statement, ...]
    table: torch.Tensor  # [CTA, statement]

    def per_cta(self, opcode: str) -> list[int]:
        """The executions of all statements whose opcode starts with this regular expression."""
        opcodes = [each.opcode for each in self.statements]
        matching = {each for each in set(opcodes) if re.match(opcode, each)}
        chosen = [index for index, each in enumerate(opcodes) if each in matching]
        return self.table[:, chosen].sum(1).tolist()

    def total(self, opcode: str) -> int:
        return sum(self.per_cta(opcode))

    def per_line(self) -> dict[int, int]:
        """Of the lines that were executed: the count of each one's busiest statement."""
        lines: dict[int, int] = {}
        for statement, count in zip(self.statements, self.table.sum(0).tolist(), strict=True):
            if count > lines.get(statement.line, 0):
                lines[statement.line] = count
        return lines
