"""Random damage to the bytes of a file."""

PIECES = [*(bytes([byte]) for byte in b'",;\t\n\r{}[]:\\\0 \xff\xe9'), b"\xef\xbb\xbf", b"null", b"1e999", b"\\ud800"]


def damaged(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 4)):
        start, other = draw.randrange(len(content) + 1), draw.randrange(len(content) + 1)
        piece = draw.choice([b"", draw.randbytes(1), draw.choice(PIECES), content[other : other + 20]])
        content[start : start + draw.choice([0, len(piece), len(piece), 8])] = piece
    return bytes(content)
