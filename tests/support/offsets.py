"""Which offsets of packed sequences are legal, written from the specification alone."""

import itertools

TOTAL = 3
# Every short list of offsets into TOTAL rows, of the values that mean something different.
SHORT_LISTS = [
    list(each)
    for length in (1, 2, 3, 4)
    for each in itertools.product([-2, -1, 0, 1, TOTAL, TOTAL + 1], repeat=length)
]


def are_legal_offsets(offsets: list[int], total: int) -> bool:
    """Whether they split into a used part and an unused tail, either of which may be empty.

    The used part never falls, and lies in 0..total. The tail holds only 0 and -1.
    """

    def is_used_part(part):
        return part == sorted(part) and all(0 <= offset <= total for offset in part)

    def is_tail(part):
        return all(offset in (0, -1) for offset in part)

    return any(
        is_tail(offsets[split:]) and is_used_part(offsets[:split])
        for split in range(len(offsets) + 1)
    )
