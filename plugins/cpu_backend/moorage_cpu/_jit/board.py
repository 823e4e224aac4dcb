"""The words that Python and the scheduler's native code share."""

# A step is a row of int64 in a table.
FUNCTION, ITEMS, WIDTH, BUFFERS, ARGUMENTS = range(STEP_WORDS := 5)
OPENS, CLOSES = -1, -2
"""The widths of the steps at the two ends of a loop."""

# The board that the threads share is int64 too. Words that change often lie 128 bytes apart.
LINE = 16
SIZE, LED, STOP = 0, 1, 2
STEP, DONE, EPOCH, SLEEPERS = LINE, 2 * LINE, 3 * LINE, 4 * LINE
LANES = 5 * LINE
