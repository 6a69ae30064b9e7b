"""Patterns of the findings for which a mutant may be killed."""

UNWRITTEN = r"^\[unwritten\]"
PHASE = r"^\[mbarrier-phase\]"
UNOBSERVED = r"^\[unobserved-phase\]"
SAME_VALUE = r"^\[same-value-store\]"
DIVERGENCE = r"^\[divergence\]"
EXIT = r"^\[exit\]"
MBARRIER = r"^\[mbarrier\]"
PEER_LAUNCH = r"^\[peer-launch\]"
RACE = r"^\[race\]"
TMEM = r"^\[tmem\]"
OUT_OF_BOUNDS = r"^\[out-of-bounds\]"
UNWAITED_WGMMA = r"^\[wgmma-register\].* has not been waited for"


def race(later, earlier):
    return rf"{RACE}.* this {later} .* races with the {earlier} of"


def deadlock(awaited):
    return rf"(?s)^\[deadlock\].*: waits for {awaited}"


STUCK_ON_MBARRIER = deadlock(r".*mbarrier 0x\w+ \(phase \d+, [1-9]\d* of \d+ arrivals")
STUCK_ON_REGISTERS = deadlock(r"[^\n]*registers")


# Each warp follows the work and the tiles by itself, so one that misreads them falls out of step.
OUT_OF_STEP = (deadlock(""), PHASE, UNOBSERVED, RACE, UNWRITTEN, OUT_OF_BOUNDS, EXIT)
