"""JPEG files: their markers, the tile index, and a decoder whose pixels equal libjpeg-turbo's.

`markers`, `scan` and `tiles` index a file when it is packed. `decoder` reads any box of it, through
`lanes` (Huffman decoding), `idct` and `colour`. No bytes can make a kernel go out of bounds.
"""
