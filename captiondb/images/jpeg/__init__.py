"""JPEG files: markers, Huffman tables and the tile index."""
