"""Row counts rounded up, since every new shape costs a compilation."""


def padded_size(n_rows: int) -> int:
    """The number of rows to compile for. The extra rows get zero weight.

    Small fits cost so little that they share a few sizes; large ones waste an eighth at most.

    >>> [padded_size(n) for n in (3, 189, 257, 5000, 100_000)]
    [256, 256, 1024, 8192, 106496]
    """
    bits = max(n_rows - 1, 1).bit_length()
    if bits <= 12:
        return 1 << max(8, bits + bits % 2)
    step = 1 << (bits if bits <= 14 else bits - 4)
    return -(-n_rows // step) * step
