"""Row counts rounded up, since every new shape costs a compilation."""


def padded_size(n_rows: int, tight: bool = False) -> int:
    """The number of rows to compile for. The extra rows get zero weight.

    A small fit costs so little that a few sizes serve them all. For a large one, or a batch of
    many (`tight`), the waste matters more than the compilations.

    >>> [padded_size(n) for n in (3, 189, 257, 5000, 100_000)]
    [256, 256, 1024, 8192, 106496]
    >>> [padded_size(n, tight=True) for n in (3, 189, 257, 5000)]
    [64, 192, 320, 5120]
    """
    bits = max(n_rows - 1, 1).bit_length()
    if bits > 14:
        step = 1 << (bits - 4)
    elif tight:
        step = 1 << max(6, bits - 3)
    else:
        step = 1 << (max(8, bits + bits % 2) if bits <= 12 else bits)
    return max(-(-n_rows // step), 1) * step
